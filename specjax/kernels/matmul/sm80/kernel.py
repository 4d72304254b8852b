"""`matmul` for any number of tokens and any weight, as one Mosaic GPU kernel after the norm's.

A block takes a tile of the tokens and a band of the outputs. The tokens are the left operand, 16 at a time. Rows past
the last token hold garbage, which stays in its own rows of the product and is never stored.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.activations import Activation
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.matmul.sm80 import plan as planning
from specjax.kernels.matmul.sm80.operand import Band, by_output, down, load_tokens
from specjax.kernels.matmul.sm80.plan import TOKENS, Plan
from specjax.kernels.matmul.sm90.formula import activated
from specjax.kernels.norm import Norm
from specjax.kernels.sm80 import copies, registers
from specjax.kernels.sm80.by_token import normalize
from specjax.kernels.sm80.launch import COMPILER_PARAMS
from specjax.kernels.sm80.ring import Ring
from specjax.kernels.sm90 import Ref, store_anyhow

type Sums = list[list[Float[Array, "16 band"]]]  # for each 16 tokens, and each half of a gated weight

_SUM = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=1)


def matmul(
    x: Float[Array, "... K"],
    weight: Weight,
    norm: Norm | None,
    bias: Float[Array, " N"] | None,
    gate: Activation | None,
    residual: Float[Array, "... M"] | None,
    dtype: jnp.dtype,
) -> Float[Array, "... M"]:
    flat, added = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, residual))
    if norm is not None:
        flat = normalize(flat, norm)
    return multiply(flat, weight, bias, added, gate=gate, dtype=dtype).reshape(*x.shape[:-1], -1)


@lowered_once("gate", "dtype")
def multiply(
    x: Float[Array, "T K"],
    weight: Weight,
    bias: Float[Array, " N"] | None,
    residual: Float[Array, "T M"] | None,
    *,
    gate: Activation | None,
    dtype: jnp.dtype,
) -> Float[Array, "T M"]:
    tokens, inputs = x.shape
    halves = 1 if gate is None else 2
    outputs = weight.shape[0] // halves
    plan = planning.choose(tokens, weight, halves)
    return plgpu.kernel(
        functools.partial(_kernel, plan=plan, gate=gate),
        out_type=jax.ShapeDtypeStruct((tokens, outputs), dtype),
        scratch_types=planning.buffers(plan, weight, halves, x.dtype),
        grid=(pl.cdiv(outputs, plan.band) * pl.cdiv(tokens, plan.tile),),
        grid_names=("block",),
        num_threads=plan.workers,
        thread_name="worker",
        kernel_name=f"matmul_sm80_{halves * outputs}x{inputs}",
        compiler_params=COMPILER_PARAMS,
    )(x, weight, bias, residual)


def _kernel(
    x: Ref,
    weight: Any,  # a reference, or a `QuantizedMatrix` of references
    bias: Ref | None,
    residual: Ref | None,
    out: Ref,
    *,
    tokens: Ref,
    weights: Ref,
    factors: list[Ref],
    partials: list[Ref],
    plan: Plan,
    gate: Activation | None,
) -> None:
    count, outputs = out.shape
    # Neighbouring blocks share a band, so all but one find it in the cache. The last band may overlap the one before.
    tiles = pl.cdiv(count, plan.tile)
    first_token = lax.rem(lax.axis_index("block"), tiles) * plan.tile
    first_own = lax.div(lax.axis_index("block"), tiles) * plan.band
    first_output = jnp.minimum(first_own, outputs - plan.band)
    overlap = first_own - first_output if outputs % plan.band else None
    first_rows = [half * outputs + first_output for half in range(weights.shape[1])]
    sums = _sum(x, tokens, first_token, Band(weight, weights, factors), first_rows, plan)
    if partials:
        _hand_over(sums, *partials)

    def by_row(ref: Ref) -> list[Float[Array, "16 band"]]:
        loaded = [by_output(ref.at[pl.ds(first, plan.band)], _SUM) for first in first_rows]
        return [down(each.astype(jnp.float32), TOKENS) for each in loaded]

    @pl.when(lax.axis_index("worker") == 0)
    def _() -> None:
        scales = by_row(weight.scales.at[0]) if isinstance(weight, QuantizedMatrix) and not factors else None
        biases = None if bias is None else by_row(bias)
        band = pl.ds(first_output, plan.band)
        own = plgpu.broadcasted_iota(jnp.int32, (TOKENS,), 0, layout=_SUM.reduce(1))
        for index, halves in enumerate(_with_partials(sums, *partials) if partials else sums):
            token = first_token + index * TOKENS + own
            y = activated(halves, scales, None, biases, gate)
            if residual is not None:
                y += registers.take_rows(residual.at[:, band], jnp.minimum(token, count - 1), _SUM).astype(jnp.float32)
            registers.put_rows(out.at[:, band], jnp.where(token < count, token, -1), y.astype(out.dtype), _SUM, overlap)


def _sum(x: Ref, tokens: Ref, first_token: Array, band: Band, first_rows: list[Array], plan: Plan) -> Sums:
    """Of this worker's segments."""
    count, inputs = x.shape
    worker = lax.axis_index("worker")
    ring = Ring(plan.stages, inputs // plan.depth // plan.workers)
    row_zeros = [band.row_zeros(first_row) for first_row in first_rows]
    fetched = min(plan.tile, count + -count % 8)

    def fetch(step: Int[Array, ""], stage: Int[Array, ""]) -> None:
        step += worker * ring.steps
        slot = worker * plan.stages + stage
        for half, first_row in enumerate(first_rows):
            band.fetch(step, slot, half, first_row)
        columns = pl.ds(step * plan.depth, plan.depth)
        copies.start_copy(x.at[:, columns], tokens.at[slot, :fetched], first_token, count - first_token)

    def add_step(stage: Int[Array, ""], sums: Sums) -> Sums:
        slot = worker * plan.stages + stage
        rights = [band.load(slot, half, zeros, x.dtype) for half, zeros in enumerate(row_zeros)]
        added = []
        for index, halves in enumerate(sums):
            left = load_tokens(tokens.at[slot], index)
            added.append([plgpu.mma(half, left, right) for half, right in zip(halves, rights, strict=True)])
        return added

    def nothing() -> Sums:
        zeros = plgpu.layout_cast(jnp.zeros((TOKENS, plan.band), jnp.float32), _SUM)
        return [[zeros] * len(first_rows) for _ in range(pl.cdiv(plan.tile, TOKENS))]

    steps = inputs // plan.depth // plan.segments

    def take_step(step: Int[Array, ""], sums: Sums) -> Sums:
        return add_step(ring.take(step, fetch), sums)

    def add_segment(segment: Int[Array, ""], so_far: Sums) -> Sums:
        own = lax.fori_loop(segment * steps, (segment + 1) * steps, take_step, nothing())
        return jax.tree.map(jnp.add, so_far, own)

    ring.fill(fetch)
    if plan.workers == plan.segments:
        return ring.take_all(fetch, add_step, nothing())
    return lax.fori_loop(0, plan.segments, add_segment, nothing())


def _hand_over(sums: Sums, partials: Ref) -> None:
    """The other workers leave their sums for the first."""
    worker = lax.axis_index("worker")

    @pl.when(worker > 0)
    def _() -> None:
        for index, halves in enumerate(sums):
            for half, own in enumerate(halves):
                store_anyhow(partials.at[worker - 1, half, pl.ds(index * TOKENS, TOKENS)], own)

    copies.wait_for_block()


def _with_partials(sums: Sums, partials: Ref) -> Sums:
    def total(own: Array, index: int, half: int) -> Array:
        for worker in range(partials.shape[0]):
            own += plgpu.load(partials.at[worker, half, pl.ds(index * TOKENS, TOKENS)], layout=_SUM, optimized=False)
        return own

    return [[total(own, index, half) for half, own in enumerate(halves)] for index, halves in enumerate(sums)]
