"""`matmul` for a few tokens as one Mosaic GPU kernel. Such a matmul takes as long as reading the weight.

A block streams a band of the weight's rows through shared memory. The tokens are the left operand, whose size is
fixed, so that a band can be as narrow as it takes to give every SM one. Rows past the last token hold garbage, which
stays in its own rows of the product and is never stored.
"""

import functools
import itertools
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
from specjax.kernels.matmul.sm90.formula import activated, add_squares, no_squares, norm_factor
from specjax.kernels.norm import Norm
from specjax.kernels.sm90 import (
    BY_ROW,
    COMPILER_PARAMS,
    EIGHT_ROWS,
    ROWS,
    SWIZZLED,
    Ref,
    across,
    step_depth,
)

_SPARE_BYTES = 7 * 1024  # of shared memory, for barriers, biases and alignment
_WIDEST = 128  # a matrix instruction takes 256 rows of the weight, and a gated band has two halves
_MAX_STAGES = 6  # more only lengthens the queue at the memory


class _Plan(NamedTuple):
    band: int  # outputs of a block
    depth: int  # inputs of a step
    stages: int  # steps in flight
    direct: bool  # whether the tokens can be fetched straight into the layout of an operand


def _plan(tokens: int, inputs: int, outputs: int, halves: int, normed: bool, itemsize: int) -> _Plan:
    # Every block reads all the tokens, so only a few tokens can afford very narrow bands or two blocks to an SM.
    few = tokens <= 16
    device = device_profile()
    resident = 2 if few and outputs * halves > 64 * device.sms else 1
    waves = pl.cdiv(outputs, _WIDEST * device.sms)
    band = max(16 if few else 32, 8 * pl.cdiv(outputs, 8 * device.sms * resident * waves))
    # A narrow band takes deep steps, to pay for the fixed cost of a step. A copy of the scale ends at 256 elements.
    rows = band * halves * resident
    depth = step_depth(inputs, 512 if rows == 16 and not normed else 256 if rows <= 64 else 128)
    direct = not normed and tokens % 8 == 0 and depth < 512
    fixed = ROWS * (itemsize * band + (0 if direct else 2 * depth))
    stage = 2 * depth * (band * halves + (ROWS if direct else 8 * pl.cdiv(tokens, 8)) + normed)
    room = (device.shared_bytes - _SPARE_BYTES) // resident - fixed
    return _Plan(band, depth, min(room // stage, _MAX_STAGES, inputs // depth), direct)


@lowered_once("gate", "dtype")
def matmul(
    x: Float[Array, "T K"],
    weight: Float[Array, "N K"],
    norm: Norm | None,
    bias: Float[Array, " N"] | None,
    residual: Float[Array, "T M"] | None,
    *,
    gate: Activation | None,
    dtype: DTypeLike,
) -> Float[Array, "T M"]:
    return _launch(x, [weight], norm, bias, residual, gate, dtype)[0]


@lowered_once()
def side_by_side(x: Float[Array, "T K"], weights: list[Float[Array, "_ K"]], norm: Norm | None) -> list[Array]:
    """The same tokens by several weights, in one launch."""
    return _launch(x, weights, norm, None, None, None, x.dtype)


def _launch(
    x: Float[Array, "T K"],
    weights: list[Float[Array, "_ K"]],
    norm: Norm | None,
    bias: Float[Array, " N"] | None,
    residual: Float[Array, "T M"] | None,
    gate: Activation | None,
    dtype: DTypeLike,
) -> list[Float[Array, "T _"]]:
    tokens, inputs = x.shape
    halves = 1 if gate is None else 2
    normed = norm is not None
    outputs = [len(weight) // halves for weight in weights]
    band, depth, stages, direct = _plan(tokens, inputs, sum(outputs), halves, normed, jnp.dtype(dtype).itemsize)
    firsts = list(itertools.accumulate((pl.cdiv(count, band) for count in outputs), initial=0))  # of their blocks
    operand = functools.partial(plgpu.SMEM, dtype=x.dtype, transforms=SWIZZLED)
    scratch: dict[str, Any] = {
        "weights": operand((stages, halves * band, depth)),
        "fetched": (
            operand((stages, ROWS, depth)) if direct else plgpu.SMEM((stages, tokens + -tokens % 8, depth), x.dtype)
        ),
        "staged": None if direct else operand((ROWS, depth)),
        "scales": plgpu.SMEM((stages, depth), x.dtype) if normed else None,
        "squares": plgpu.SMEM((ROWS,), jnp.float32),
        "result": plgpu.SMEM((ROWS, band), dtype),
        "stage_ready": plgpu.Barrier(num_barriers=stages, num_arrivals=halves + 1 + normed),
        "residual_ready": plgpu.Barrier(),
        "biases": None if bias is None else [plgpu.SMEM((band,), bias.dtype)] * halves,
        "bias_ready": None if bias is None else plgpu.Barrier(num_arrivals=halves),
    }

    def kernel(x: Ref, matrices: list[Ref], norm: Any, bias: Ref, residual: Ref, *outs: Ref, **scratch: Any) -> None:
        block = lax.axis_index("band")
        for weight, out, (first, stop) in zip(matrices, outs, itertools.pairwise(firsts), strict=True):
            own = functools.partial(_kernel, block - first, x, weight, norm, bias, residual, out, gate=gate, **scratch)
            pl.when(len(outs) == 1 or (block >= first) & (block < stop))(own)

    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((tokens, count), dtype) for count in outputs],
        scratch_types=scratch,
        grid=(firsts[-1],),
        grid_names=("band",),
        kernel_name=f"matmul_{halves * sum(outputs)}x{inputs}",
        compiler_params=COMPILER_PARAMS,
    )(x, weights, norm, bias, residual)


def _kernel(
    block: Array,
    x: Ref,
    weight: Ref,
    norm: Any,  # a `Norm` whose weight is a reference, or None
    bias: Ref | None,
    residual: Ref | None,
    out: Ref,
    *,
    weights: Ref,
    fetched: Ref,
    staged: Ref | None,
    scales: Ref,
    squares: Ref,
    result: Ref,
    stage_ready: Ref,
    residual_ready: Ref,
    biases: list[Ref],
    bias_ready: Ref,
    gate: Activation | None,
) -> None:
    tokens, inputs = x.shape
    outputs = out.shape[1]
    stages, padded, depth = fetched.shape
    band = result.shape[1]
    halves = weights.shape[1] // band
    steps = inputs // depth

    def fetch(index: Array) -> None:
        stage = lax.rem(index, stages)
        columns = pl.ds(index * depth, depth)
        ready = stage_ready.at[stage]
        for half in range(halves):
            rows = pl.ds(half * outputs + block * band, band)
            plgpu.copy_gmem_to_smem(weight.at[rows, columns], weights.at[stage, pl.ds(half * band, band)], ready)
        plgpu.copy_gmem_to_smem(x.at[:, columns], fetched.at[stage, :tokens], ready)
        if norm is not None:
            plgpu.copy_gmem_to_smem(norm.weight.at[columns], scales.at[stage], ready)

    def step(product: Ref, index: Array, total: Array) -> Array:
        stage = lax.rem(index, stages)
        plgpu.barrier_wait(stage_ready.at[stage])
        if staged is not None:
            plain = scaled = plgpu.load(fetched.at[stage], layout=EIGHT_ROWS, optimized=False)
            if norm is not None:
                factors = plgpu.load(scales.at[stage], layout=EIGHT_ROWS.reduce(0), optimized=False)
                scaled = norm.scaled(plain, lax.broadcast_in_dim(factors, plain.shape, [1]))
            staged[:padded] = scaled
            plgpu.commit_smem()
        plgpu.wgmma(product, fetched.at[stage] if staged is None else staged, weights.at[stage].transpose((1, 0)))
        if norm is not None:
            total = add_squares(total, plain)
        plgpu.wgmma_wait(0)
        pl.when(index + stages < steps)(lambda: fetch(index + stages))
        return total

    def multiply(product: Ref) -> Array:
        total = lax.fori_loop(0, steps, functools.partial(step, product), None if norm is None else no_squares(padded))
        if norm is not None:
            squares[:padded] = total.sum(axis=1)
        return product[...]

    pl.loop(0, stages)(fetch)
    if residual is not None:
        plgpu.copy_gmem_to_smem(residual.at[:, pl.ds(block * band, band)], result.at[:tokens], residual_ready)
    if bias is not None:
        for half, buffer in enumerate(biases):
            plgpu.copy_gmem_to_smem(bias.at[pl.ds(half * outputs + block * band, band)], buffer, bias_ready)
    y = pl.run_scoped(multiply, plgpu.ACC((ROWS, halves * band), jnp.float32))

    factors = None
    if norm is not None:
        factors = across(norm_factor(plgpu.load(squares, layout=BY_ROW, optimized=False), inputs, norm.eps), band)
    shifts = None
    if bias is not None:
        plgpu.barrier_wait(bias_ready)
        loaded = [plgpu.load(buffer, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False) for buffer in biases]
        shifts = [lax.broadcast_in_dim(each.astype(jnp.float32), (ROWS, band), [1]) for each in loaded]
    y = activated([y] if gate is None else [y[:, :band], y[:, band:]], None, factors, shifts, gate)
    if residual is not None:
        plgpu.barrier_wait(residual_ready)
        y += plgpu.load(result, layout=plgpu.Layout.WGMMA, optimized=False)
    result[...] = y.astype(result.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(result.at[:tokens], out.at[:, pl.ds(block * band, band)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
