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
from specjax.paged_attention.sm90.block import FLOOR, Block, Kernel, Words
from specjax.paged_attention.sm90.codes import KEYS, VALUES, Ring

type _Carry = tuple[Float[Array, "D rows"], Float[Array, " rows"], Float[Array, "page_size rows"], Words]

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

    def step(index: Array, carry: _Carry) -> _Carry:
        weighted, top, totals, words = carry
        next_words = block.words(index + 1, rows, _BY_COLUMN)

        def multiply(product: Ref) -> Array:
            plgpu.wgmma(product, ring.widened(block, index, KEYS, plgpu.Layout.WGMMA), queries.transpose((1, 0)))
            values[...] = ring.widened(block, index, VALUES)
            return product[...]

        with ring.holding(block, index):
            scores = pl.run_scoped(multiply, plgpu.ACC((PAGE_SIZE, count), jnp.float32))
            scores = block.masked(index, scores, words, slot_axis=0)
            new_top = jnp.maximum(top, scores.max(axis=0) * block.scale)
            shares, fade = jnp.exp2(scores * block.scale - _down(new_top, PAGE_SIZE)), jnp.exp2(top - new_top)
            _store_transposed(weights, shares)
        weighted = pl.run_state(
            lambda product: plgpu.wgmma(product, values.transpose((1, 0)), weights.transpose((1, 0)))
        )(plgpu.ACC.init(weighted * _down(fade, dim)))
        return weighted, new_top, totals * _down(fade, PAGE_SIZE) + shares, next_words

    ring.start(block)
    plgpu.copy_gmem_to_smem(block.queries.at[rows], queries, queries_ready)
    start = (
        plgpu.layout_cast(jnp.zeros((dim, count), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full(count, FLOOR, jnp.float32), _BY_COLUMN),
        plgpu.layout_cast(jnp.zeros((PAGE_SIZE, count), jnp.float32), plgpu.Layout.WGMMA),
        block.words(0, rows, _BY_COLUMN),
    )
    plgpu.barrier_wait(queries_ready)
    weighted, top, totals, _ = lax.fori_loop(0, block.steps, step, start)

    total = jnp.maximum(totals.sum(axis=0), 1e-30)  # a query that sees nothing gets zeros
    log_total[...] = top + jnp.log2(total)
    _store_transposed(queries, weighted * _down(1 / total, dim))
    plgpu.copy_smem_to_gmem(queries, block.part.at[rows])
    plgpu.copy_smem_to_gmem(log_total, block.log_total)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _down(x: Float[Array, " rows"], size: int) -> Float[Array, "size rows"]:
    return lax.broadcast_in_dim(x, (size, len(x)), [1])


def _store_transposed(ref: Ref, x: Float[Array, "size rows"]) -> None:
    ref.transpose((1, 0))[...] = plgpu.layout_cast(x.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    plgpu.commit_smem()
