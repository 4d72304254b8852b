"""`matmul` for many tokens as one Mosaic GPU kernel, which is bound by its tensor cores.

A block stays on its SM and takes one tile of the result after another. One warpgroup fetches, and runs ahead into the
next tile while the other two, with 64 tokens each, finish the last.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.activations import Activation
from specjax.kernels.device import device_profile
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.sm90.formula import activated
from specjax.kernels.sm90 import BY_ROW, COMPILER_PARAMS, ROWS, SWIZZLED, Ref, across, swizzled

_MULTIPLIERS = 2
_TOKENS = _MULTIPLIERS * ROWS
_SPARE_BYTES = 2 * 1024  # of shared memory, for barriers and alignment
_BANDS = (256, 192, 128, 96, 64, 32, 16)
_MAX_STAGES = 8
_RESULT_BYTES = 256  # of a token's outputs that pass through shared memory at once
_FETCH_COST = 0.62  # of a row of either operand, over that of multiplying by a row of the weight


class _Plan(NamedTuple):
    band: int  # outputs of a tile
    depth: int  # inputs of a step
    stages: int
    blocks: int


def _plan(tokens: int, outputs: int, halves: int, segments: tuple[int, ...]) -> _Plan:
    device = device_profile()

    def tiles(band: int) -> int:
        return pl.cdiv(tokens, _TOKENS) * pl.cdiv(outputs, band)

    def cost(band: int) -> float:
        return pl.cdiv(tiles(band), device.sms) * max(halves * band, _FETCH_COST * (_TOKENS + halves * band))

    widest = 256 if len(segments) == 2 else 128  # a second sum takes as many registers again
    band = min((band for band in _BANDS if halves * band <= widest and band <= outputs), key=cost)
    depth = math.gcd(*segments, 128 if halves * band <= 64 else 64)
    room = device.shared_bytes - _SPARE_BYTES - _TOKENS * _RESULT_BYTES
    stages = min(room // (2 * depth * (_TOKENS + halves * band)), _MAX_STAGES)
    return _Plan(band, depth, stages, min(tiles(band), device.sms))


@lowered_once("segments", "gate", "dtype")
def matmul(
    x: Float[Array, "T K"],
    weight: Float[Array, "N K"],
    scales: Float[Array, " N"] | None,
    factors: Float[Array, " _"] | None,
    bias: Float[Array, " N"] | None,
    residual: Float[Array, "T M"] | None,
    *,
    segments: tuple[int, ...],
    gate: Activation | None,
    dtype: DTypeLike,
) -> Float[Array, "T M"]:
    """T is in eights. `factors` are those of `prenorm`. The inputs between two `segments` are summed by themselves."""
    halves = 1 if gate is None else 2
    outputs = len(weight) // halves
    plan = _plan(len(x), outputs, halves, segments)
    itemsize = jnp.dtype(dtype).itemsize
    piece = math.gcd(plan.band, _RESULT_BYTES // itemsize)
    operand = functools.partial(plgpu.SMEM, dtype=x.dtype, transforms=SWIZZLED)
    scratch: dict[str, Any] = {
        "fetched": operand((plan.stages, _TOKENS, plan.depth)),
        "weights": operand((plan.stages, halves * plan.band, plan.depth)),
        "results": plgpu.SMEM(
            (_MULTIPLIERS, ROWS, piece), dtype, transforms=swizzled(math.gcd(piece, outputs), itemsize)
        ),
        "stage_ready": plgpu.Barrier(num_barriers=plan.stages, num_arrivals=1 + halves),
        "stage_used": plgpu.Barrier(num_barriers=plan.stages, num_arrivals=_MULTIPLIERS),
        "residual_ready": plgpu.Barrier(num_barriers=_MULTIPLIERS),
    }
    # These are read straight from memory, which the last band must not overshoot.
    scales, bias = jax.tree.map(lambda vector: jnp.pad(vector, (0, -outputs % plan.band)), (scales, bias))
    return plgpu.kernel(
        functools.partial(_kernel, plan=plan, segments=segments, gate=gate),
        out_type=jax.ShapeDtypeStruct((len(x), outputs), dtype),
        scratch_types=scratch,
        grid=(plan.blocks,),
        grid_names=("block",),
        num_threads=_MULTIPLIERS + 1,
        thread_name="warpgroup",
        kernel_name=f"matmul_tiled_{len(weight)}x{x.shape[1]}",
        compiler_params=COMPILER_PARAMS,
    )(x, weight, scales, factors, bias, residual)


def _kernel(
    x: Ref,
    weight: Ref,
    scales: Ref | None,
    factors: Ref | None,
    bias: Ref | None,
    residual: Ref | None,
    out: Ref,
    *,
    fetched: Ref,
    weights: Ref,
    results: Ref,
    stage_ready: Ref,
    stage_used: Ref,
    residual_ready: Ref,
    plan: _Plan,
    segments: tuple[int, ...],
    gate: Activation | None,
) -> None:
    band, depth, stages, blocks = plan
    tokens, outputs = out.shape
    halves = weights.shape[1] // band
    piece = results.shape[-1]
    steps = x.shape[1] // depth
    tiles_down = pl.cdiv(tokens, _TOKENS)
    block = lax.axis_index("block")
    warpgroup = lax.axis_index("warpgroup")
    own_tiles = lax.div(tiles_down * pl.cdiv(outputs, band) - block + blocks - 1, blocks)

    def corner(turn: Array) -> tuple[Array, Array]:
        """The first token and output of a tile. Blocks that run together share their weights."""
        tile = block + turn * blocks
        return lax.rem(tile, tiles_down) * _TOKENS, lax.div(tile, tiles_down) * band

    def fetch_tile(turn: Array) -> None:
        token, output = corner(turn)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            count = turn * steps + step
            stage = lax.rem(count, stages)
            columns = pl.ds(step * depth, depth)
            pl.when(count >= stages)(lambda: plgpu.barrier_wait(stage_used.at[stage]))
            plgpu.copy_gmem_to_smem(x.at[pl.ds(token, _TOKENS), columns], fetched.at[stage], stage_ready.at[stage])
            for half in range(halves):
                source = weight.at[pl.ds(half * outputs + output, band), columns]
                plgpu.copy_gmem_to_smem(source, weights.at[stage, pl.ds(half * band, band)], stage_ready.at[stage])

    def release(count: Array, wanted: Array | bool = True) -> None:
        is_needed_again = count + stages < own_tiles * steps
        pl.when(is_needed_again & wanted)(lambda: plgpu.barrier_arrive(stage_used.at[lax.rem(count, stages)]))

    def sum_segment(first: Array, last: Array, product: Ref) -> Array:
        @pl.loop(first, last)
        def _(count: Array) -> None:
            stage = lax.rem(count, stages)
            plgpu.barrier_wait(stage_ready.at[stage])
            plgpu.wgmma(product, fetched.at[stage, pl.ds(warpgroup * ROWS, ROWS)], weights.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            release(count - 1, count > first)

        y = product[...]
        release(last - 1)
        return y

    def by_column(vector: Any, output: Array) -> list[Array] | None:
        if vector is None:
            return None
        runs = [vector.at[pl.ds(half * outputs + output, piece)] for half in range(halves)]
        loaded = [plgpu.load(run, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False) for run in runs]
        return [lax.broadcast_in_dim(each.astype(jnp.float32), (ROWS, piece), [1]) for each in loaded]

    def multiply_tile(turn: Array) -> None:
        token, output = corner(turn)
        rows = pl.ds(token + warpgroup * ROWS, ROWS)
        result = results.at[warpgroup]

        def prepare(start: int) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            if residual is not None:
                source = residual.at[rows, pl.ds(output + start, piece)]
                plgpu.copy_gmem_to_smem(source, result, residual_ready.at[warpgroup])

        prepare(0)
        factor = None if factors is None else plgpu.load(factors.at[rows], layout=BY_ROW, optimized=False)
        y = None
        for start, stop in itertools.pairwise(segments):
            counts = turn * steps + start // depth, turn * steps + stop // depth
            part = pl.run_scoped(functools.partial(sum_segment, *counts), plgpu.ACC((ROWS, halves * band), jnp.float32))
            y = part if y is None else y + part
        assert y is not None

        for start in range(0, band, piece):
            if start:
                prepare(start)
            sums = [y[:, half * band + start : half * band + start + piece] for half in range(halves)]
            spread = None if factor is None else across(factor, piece)
            z = activated(sums, by_column(scales, output + start), spread, by_column(bias, output + start), gate)
            if residual is not None:
                plgpu.barrier_wait(residual_ready.at[warpgroup])
                z += result[...]
            result[...] = z.astype(result.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(result, out.at[rows, pl.ds(output + start, piece)])

    def fetch() -> None:
        plgpu.set_max_registers(40, action="decrease")
        pl.loop(0, own_tiles)(fetch_tile)

    def multiply() -> None:
        plgpu.set_max_registers(232, action="increase")
        pl.loop(0, own_tiles)(multiply_tile)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    lax.cond(warpgroup == _MULTIPLIERS, fetch, multiply)
