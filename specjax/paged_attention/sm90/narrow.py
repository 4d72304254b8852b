"""Attention over 8-bit pages for a few rows of queries, as in a plain step.

Such a page arrives too fast to spend a tile of 64 rows on it. So everything is transposed: the page is the left operand
of both products, which lets its keys stay in registers, and the queries are the narrow side.
"""

import functools

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.sm90 import COMPILER_PARAMS, SWIZZLED, Ref
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.sm90.block import Block, Kernel, Words
from specjax.paged_attention.sm90.codes import KEYS, VALUES, Ring
from specjax.paged_attention.sm90.fold import FLOOR, Fold, over_lanes

MOST_ROWS = 16  # with 32, the wide kernel is faster
_BY_COLUMN = plgpu.Layout.WGMMA.reduce(0)
_PARAMS = COMPILER_PARAMS.replace(reduction_scratch_bytes=2048)  # a page's slots are spread over the four warps


def kernel(rows: int, dim: int, dtype: jnp.dtype) -> Kernel:
    rows += -rows % 8
    operand = functools.partial(plgpu.SMEM, dtype=dtype, transforms=SWIZZLED)
    scratch = {
        "queries": operand((rows, dim)),
        "weights": operand((rows, PAGE_SIZE)),
        "values": operand((PAGE_SIZE, dim)),
        "log_total": plgpu.SMEM((rows,), jnp.float32),  # too short to store directly
        "ring": Ring.scratch(dim),
        "queries_ready": plgpu.Barrier(),
    }
    # One block multiplies while the other waits for a product or a barrier.
    return Kernel(_body, scratch, rows, warpgroups=1, blocks_per_sm=2, params=_PARAMS)


def _body(
    block: Block, *, queries: Ref, weights: Ref, values: Ref, log_total: Ref, ring: Ring, queries_ready: Ref
) -> None:
    count, dim = queries.shape
    rows = pl.ds(block.tile * count, count)  # computed, since a fixed slice may not overshoot a short group

    spread = functools.partial(_down, size=dim)

    def step(index: Array, carry: tuple[Fold, Words]) -> tuple[Fold, Words]:
        (weighted, totals, top), words = carry
        next_words = block.words(index + 1, rows, _BY_COLUMN)

        def multiply(product: Ref) -> Array:
            plgpu.wgmma(product, ring.widened(block, index, KEYS, plgpu.Layout.WGMMA), queries.transpose((1, 0)))
            values[...] = ring.widened(block, index, VALUES)
            return product[...]

        with ring.holding(block, index):
            scores = pl.run_scoped(multiply, plgpu.ACC((PAGE_SIZE, count), jnp.float32))
            scores = block.masked(index, scores, words, slot_axis=0)
            new_top = jnp.maximum(top, scores.max(axis=0) * block.scale)
            _store_transposed(weights, jnp.exp2(scores * block.scale - _down(new_top, PAGE_SIZE)))
        fade = jnp.exp2(top - new_top)
        ones = plgpu.layout_cast(jnp.ones((PAGE_SIZE, PAGE_SIZE), weights.dtype), plgpu.Layout.WGMMA)

        def add(products: tuple[Ref, Ref]) -> None:
            plgpu.wgmma(products[0], values.transpose((1, 0)), weights.transpose((1, 0)))
            plgpu.wgmma(products[1], ones, weights.transpose((1, 0)))

        faded = weighted * spread(fade), totals * _down(fade, PAGE_SIZE)
        weighted, totals = pl.run_state(add)((plgpu.ACC.init(faded[0]), plgpu.ACC.init(faded[1])))
        return Fold(weighted, totals, new_top), next_words

    def nothing() -> Fold:
        return Fold(
            plgpu.layout_cast(jnp.zeros((dim, count), jnp.float32), plgpu.Layout.WGMMA),
            plgpu.layout_cast(jnp.zeros(count, jnp.float32), _BY_COLUMN),
            plgpu.layout_cast(jnp.full(count, FLOOR, jnp.float32), _BY_COLUMN),
        )

    def start() -> Fold:
        return nothing().with_sinks(block.sink_logits, block.tile * count, _BY_COLUMN, spread)

    def attend_lane(first: Array, last: Array, words: Words) -> tuple[Fold, Words]:
        totals = plgpu.layout_cast(jnp.zeros((PAGE_SIZE, count), jnp.float32), plgpu.Layout.WGMMA)
        lane, words = lax.fori_loop(first, last, step, (nothing()._replace(total=totals), words))
        return lane._replace(total=lane.total.max(axis=0)), words

    ring.start(block)
    plgpu.copy_gmem_to_smem(block.queries.at[rows], queries, queries_ready)
    words = block.words(0, rows, _BY_COLUMN)
    plgpu.barrier_wait(queries_ready)
    result, log_total[...] = over_lanes(block, attend_lane, start, words, spread).part(spread, queries.dtype)
    _store_transposed(queries, result)
    plgpu.copy_smem_to_gmem(queries, block.part.at[rows])
    plgpu.copy_smem_to_gmem(log_total, block.log_total)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _down(x: Float[Array, " rows"], size: int) -> Float[Array, "size rows"]:
    return lax.broadcast_in_dim(x, (size, len(x)), [1])


def _store_transposed(ref: Ref, x: Float[Array, "size rows"]) -> None:
    ref.transpose((1, 0))[...] = plgpu.layout_cast(x.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    plgpu.commit_smem()
