"""`matmul` for a few tokens and a quantized weight as one Mosaic GPU kernel.

The weight is the left operand, which a matrix instruction can take from registers, and the tokens are the narrow right
one. A band is then always 64 rows, too few bands to fill the card, so several warpgroups (the workers) share a band's
inputs and add up their products at the end. Places past the last token hold garbage, which is never stored.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.activations import Activation
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.sm90 import codes as sm90_codes
from specjax.kernels.matmul.sm90 import plan as sm90_plan
from specjax.kernels.matmul.sm90.formula import activated, add_squares, no_squares, norm_factor
from specjax.kernels.matmul.sm90.plan import Buffers, Plan
from specjax.kernels.norm import Norm
from specjax.kernels.sm90 import BY_ROW, COMPILER_PARAMS, EIGHT_ROWS, ROWS, Ref, store_anyhow

# The default lowering cannot read a slice of another block's shared memory.
_COMPILER_PARAMS = COMPILER_PARAMS.replace(lowering_semantics=plgpu.LoweringSemantics.Lane)
_MATRIX = plgpu.Layout.WGMMA


@lowered_once("gate", "dtype")
def matmul(
    x: Float[Array, "T K"],
    weight: QuantizedMatrix,
    norm: Norm | None,
    factors: Float[Array, " _"] | None,
    bias: Float[Array, " N"] | None,
    residual: Float[Array, "T M"] | None,
    *,
    gate: Activation | None,
    dtype: DTypeLike,
) -> Float[Array, "T M"]:
    """It takes a `norm`, or the `factors` of `prenorm`, or neither. There must be a plan for it."""
    tokens, inputs = x.shape
    halves = 1 if gate is None else 2
    normed, biased = norm is not None, bias is not None
    plan = sm90_plan.choose(x, weight, normed, biased, halves, dtype)
    assert plan is not None
    blocks, threads, _ = plan.workers
    stages = plan.stages
    outputs = weight.shape[0] // halves
    meeting = functools.partial(plgpu.ClusterBarrier, collective_axes=("block",)) if blocks > 1 else plgpu.Barrier
    scratch: dict[str, Any] = {
        "buffers": sm90_plan.buffers(plan, x, weight, normed, biased, halves, dtype),
        "stage_ready": plgpu.Barrier(num_barriers=threads * stages, num_arrivals=halves + 1 + normed),
        "scales_ready": plgpu.Barrier(
            num_barriers=threads, num_arrivals=halves * (1 + (weight.zeros is not None) + biased)
        ),
        "residual_ready": plgpu.Barrier(num_barriers=threads),
        "meetings": meeting(num_barriers=2, num_arrivals=threads),
    }
    return plgpu.kernel(
        functools.partial(_kernel, plan=plan, gate=gate),
        out_type=jax.ShapeDtypeStruct((tokens, outputs), dtype),
        scratch_types=scratch,
        grid=(pl.cdiv(outputs, ROWS),),
        grid_names=("band",),
        cluster=(blocks,) if blocks > 1 else (),
        cluster_names=("block",) if blocks > 1 else (),
        num_threads=threads,
        thread_name="thread",
        kernel_name=f"matmul_{weight.kind}_{weight.shape[0]}x{inputs}",
        compiler_params=_COMPILER_PARAMS,
    )(x, weight, norm, factors, bias, residual)


def _kernel(
    x: Ref,
    weight: Any,  # a `QuantizedMatrix` of references
    norm: Any,  # a `Norm` whose weight is a reference, or None
    factors: Ref | None,
    bias: Ref | None,
    residual: Ref | None,
    out: Ref,
    *,
    buffers: Buffers,
    stage_ready: Ref,
    scales_ready: Ref,
    residual_ready: Ref,
    meetings: Ref,
    plan: Plan,
    gate: Activation | None,
) -> None:
    tokens, inputs = x.shape
    (blocks, threads, granule), depth, stages = plan
    span = weight.span
    band, thread = lax.axis_index("band"), lax.axis_index("thread")
    own = Buffers(*(None if buffer is None else buffer.at[thread] for buffer in buffers))
    halves, padded, _ = own.product.shape
    workers, worker = blocks * threads, thread + (threads * lax.axis_index("block") if blocks > 1 else 0)
    first, last = (lax.div((worker + i) * (inputs // granule), workers) * (granule // depth) for i in range(2))
    group, width = inputs // weight.scales.shape[0], own.words.shape[-1]
    rows = [pl.ds(half * out.shape[1] + band * ROWS, ROWS) for half in range(halves)]

    def fetch(index: Array) -> None:
        stage, columns = lax.rem(index, stages), pl.ds(index * depth, depth)
        ready = stage_ready.at[thread * stages + stage]
        for half in range(halves):
            plgpu.copy_gmem_to_smem(
                weight.codes.at[rows[half], pl.ds(index * width, width)], own.words.at[stage, half], ready
            )
        plgpu.copy_gmem_to_smem(x.at[:, columns], own.fetched.at[stage, :tokens], ready)
        if own.norm_weights is not None:
            plgpu.copy_gmem_to_smem(norm.weight.at[columns], own.norm_weights.at[stage], ready)

    def fetch_scales() -> None:
        groups = plan.workers.groups(weight)
        mine = pl.ds(lax.div(first * depth, group), groups)
        for half in range(halves):
            for source, buffer in ((weight.scales, own.scales), (weight.zeros, own.zeros)):
                if source is not None and buffer is not None:
                    plgpu.copy_gmem_to_smem(source.at[mine, rows[half]], buffer.at[half], scales_ready.at[thread])
            if bias is not None and own.bias is not None:
                plgpu.copy_gmem_to_smem(bias.at[rows[half]], own.bias.at[half], scales_ready.at[thread])

    def by_row(buffer: Ref, half: int, column: Array | int) -> Array:
        at = 0 if group == inputs else lax.div(column, group)
        return plgpu.load(buffer.at[half, at], layout=BY_ROW, optimized=False)

    def operand(words: Array, half: int, column: Array) -> Array:
        """A span of the weight, which starts at this column of the worker's share. A whole row's scale comes later."""
        codes = sm90_codes.decode(words, weight.kind, x.dtype)
        size = min(group, span)
        pieces = []
        for start in range(0, span, size):
            piece = codes[:, start : start + size]
            if own.zeros is not None:
                zeros = sm90_codes.biased(by_row(own.zeros, half, column + start), x.dtype)
                piece -= _spread(zeros, piece.shape, 0, _MATRIX)
            if group < inputs:
                scales = by_row(own.scales, half, column + start).astype(jnp.float32).astype(x.dtype)
                piece *= _spread(scales, piece.shape, 0, _MATRIX)
            pieces.append(piece)
        return jnp.concatenate(pieces, axis=1)

    def restage(stage: Array, staged: Ref, total: Array) -> Array:
        """Scale a step's tokens for the norm and lay them out as an operand. Adds their squares to `total`."""

        def repeated(row: Ref) -> Array:
            return _spread(plgpu.load(row, layout=EIGHT_ROWS.reduce(0), optimized=False), staged.shape, 1, EIGHT_ROWS)

        fetched = own.fetched.at[stage]
        values = repeated(fetched.at[0]) if tokens == 1 else plgpu.load(fetched, layout=EIGHT_ROWS, optimized=False)
        if own.norm_weights is not None:
            total = add_squares(total, values)
            values = norm.scaled(values, repeated(own.norm_weights.at[stage]))
        staged[...] = values
        plgpu.commit_smem()
        return total

    def step(products: tuple[Ref, ...], index: Array, total: Array) -> Array:
        stage = lax.rem(index, stages)
        plgpu.barrier_wait(stage_ready.at[thread * stages + stage])
        right = own.fetched.at[stage]
        if own.staged is not None:
            right, total = own.staged, restage(stage, own.staged, total)
        size = span * width // depth
        for half, product in enumerate(products):
            words = plgpu.load(own.words.at[stage, half], layout=_MATRIX)
            for nth in range(depth // span):
                left = operand(words[:, nth * size : (nth + 1) * size], half, (index - first) * depth + nth * span)
                plgpu.wgmma(product, left, right.at[:, pl.ds(nth * span, span)].transpose((1, 0)))
                plgpu.wgmma_wait(1)
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()
        pl.when(index + stages < last)(lambda: fetch(index + stages))
        return total

    def multiply(*products: Ref) -> None:
        zeros = None if own.squares is None else no_squares(padded)
        total = lax.fori_loop(first, last, functools.partial(step, products), zeros)
        if own.squares is not None:
            store_anyhow(own.squares.at[:padded], total.sum(axis=1))
        for half, product in enumerate(products):
            y = plgpu.layout_cast(product[...], plgpu.Layout.WGMMA_TRANSPOSED)
            store_anyhow(own.product.at[half].transpose((1, 0)), y)

    def summed(buffer: Ref, index: tuple[Any, ...], layout: Any) -> Array:
        peers = [plgpu.cluster_ref(buffer, {"block": block}) for block in range(blocks)] if blocks > 1 else [buffer]
        parts = [
            plgpu.load(peer.at[i, *index], layout=layout, optimized=False) for peer in peers for i in range(threads)
        ]
        return functools.reduce(jnp.add, parts)

    def window(ref: Ref, token: Array) -> Ref:
        return ref.at[pl.ds(token, min(tokens, 8)), rows[0]]

    def fetch_residual(token: Array) -> None:
        if residual is not None:
            copy = functools.partial(plgpu.copy_gmem_to_smem, window(residual, token), own.result.at[: min(tokens, 8)])
            pl.when(token < tokens)(lambda: copy(residual_ready.at[thread]))

    def by_column(vectors: list[Ref]) -> list[Array]:
        loaded = [plgpu.load(vector, layout=EIGHT_ROWS.reduce(0), optimized=False) for vector in vectors]
        return [_spread(each.astype(jnp.float32), (8, ROWS), 1, EIGHT_ROWS) for each in loaded]

    def finish(token: Array) -> None:
        eight = pl.ds(token, 8)
        factor = None
        if factors is not None:
            factor = plgpu.load(factors.at[eight], layout=EIGHT_ROWS.reduce(1), optimized=False)
        elif buffers.squares is not None:
            factor = norm_factor(summed(buffers.squares, (eight,), EIGHT_ROWS.reduce(1)), inputs, norm.eps)
        z = activated(
            [summed(buffers.product, (half, eight), EIGHT_ROWS) for half in range(halves)],
            by_column([own.scales.at[half, 0] for half in range(halves)]) if group == inputs else None,
            None if factor is None else _spread(factor, (8, ROWS), 0, EIGHT_ROWS),
            None if own.bias is None else by_column([own.bias.at[half] for half in range(halves)]),
            gate,
        )
        if residual is not None:
            plgpu.barrier_wait(residual_ready.at[thread])
            z += plgpu.load(own.result, layout=EIGHT_ROWS, optimized=False)
        store_anyhow(own.result, z.astype(out.dtype))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(own.result.at[: min(tokens, 8)], window(out, token))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        fetch_residual(token + 8 * workers)

    def meet(index: int) -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(meetings.at[index])
        plgpu.barrier_wait(meetings.at[index])

    fetch(first)
    fetch_scales()
    pl.loop(first + 1, jnp.minimum(first + stages, last))(fetch)
    fetch_residual(8 * worker)
    plgpu.barrier_wait(scales_ready.at[thread])
    pl.run_scoped(multiply, *[plgpu.ACC((ROWS, padded), jnp.float32)] * halves)
    meet(0)
    pl.loop(8 * worker, tokens, step=8 * workers)(finish)
    if blocks > 1:
        meet(1)  # a block's shared memory ends with it


def _spread(vector: Array, shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)
