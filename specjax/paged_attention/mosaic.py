"""Paged attention for Hopper GPUs, in Pallas Mosaic GPU.

A block takes one key head of one sequence, a tile of the queries that read it, and every n-th page. The queries of a
group are rows of the same tile, so a page is fetched once for all of them.
"""

import functools
import math

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.paged_attention.masks import WORD, View
from specjax.paged_attention.mosaic_common import BY_ROW, COMPILER_PARAMS, ROWS, SMS, SWIZZLED, Ref, across
from specjax.paged_attention.mosaic_mask import page_masks
from specjax.paged_attention.mosaic_merge import merge
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool

type _Words = list[UInt32[Array, " rows"]]
type _Carry = tuple[Float[Array, "rows D"], Float[Array, " rows"], Float[Array, " rows"], _Words]

_STAGES = 3  # pages in flight
_MAX_SPLITS = 33  # the merge holds them all in registers
_FLOOR = -1e30  # a finite stand-in for the maximum of no scores


def attend(queries: Float[Array, "B Q H D"], pool: Pool, layer: Int[Array, ""], view: View) -> Float[Array, "B Q H D"]:
    batch, count, heads, dim = queries.shape
    kv_heads = pool.data.shape[3]
    group = heads // kv_heads
    rows = count * group
    warpgroups = 1 if rows <= ROWS else 2
    tiles = pl.cdiv(rows, warpgroups * ROWS)
    splits = max(1, min(SMS // (batch * kv_heads * tiles), view.table.shape[1], _MAX_SPLITS))

    # A copy moves whole groups of 8 rows, or one short group. It fills with zeros, or drops, what lies past the end.
    folded = queries.reshape(batch, count, kv_heads, group, dim).swapaxes(1, 2).reshape(-1, rows, dim)
    if rows > 8 or splits > 1:
        folded = jnp.pad(folded, [(0, 0), (0, -rows % 8), (0, 0)])
    masks, bounds = page_masks(view, group, warpgroups * ROWS)
    operand = functools.partial(plgpu.SMEM, dtype=queries.dtype, transforms=SWIZZLED)
    parts, log_totals = plgpu.kernel(
        _kernel,
        out_type=[
            jax.ShapeDtypeStruct((splits, *folded.shape), queries.dtype),
            jax.ShapeDtypeStruct((splits, len(folded), masks.shape[-1]), jnp.float32),
        ],
        scratch_types={
            "query_tiles": operand((warpgroups, ROWS, dim)),
            "keys": operand((_STAGES, PAGE_SIZE, dim)),
            "values": operand((_STAGES, PAGE_SIZE, dim)),
            "queries_ready": plgpu.Barrier(num_barriers=warpgroups),
            "page_ready": plgpu.Barrier(num_barriers=_STAGES, num_arrivals=2),
            "page_used": plgpu.Barrier(num_barriers=_STAGES),
            "page_cleaned": plgpu.Barrier(),
        },
        grid=(tiles, splits, len(folded)),
        grid_names=("tile", "split", "head"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name="paged_attention",
        compiler_params=COMPILER_PARAMS,
    )(folded, pool.data, layer[None], view.table, masks, bounds)

    if splits > 1:
        return merge(parts, log_totals, queries.shape)
    return parts[0, :, :rows].reshape(batch, kv_heads, count, group, dim).swapaxes(1, 2).reshape(queries.shape)


def _kernel(
    queries: Ref,
    pool: Ref,
    layer_index: Ref,
    table: Ref,
    masks: Ref,
    bounds: Ref,
    parts: Ref,
    log_totals: Ref,
    *,
    query_tiles: Ref,
    keys: Ref,
    values: Ref,
    queries_ready: Ref,
    page_ready: Ref,
    page_used: Ref,
    page_cleaned: Ref,
) -> None:
    (warpgroups, _, dim), kv_heads, splits = query_tiles.shape, pool.shape[3], parts.shape[0]
    warpgroup, split, head = lax.axis_index("warpgroup"), lax.axis_index("split"), lax.axis_index("head")
    sequence, kv_head = lax.div(head, kv_heads), lax.rem(head, kv_heads)
    # Later tiles of a causal chunk see more pages, so they start first.
    tile = bounds.shape[1] - 1 - lax.axis_index("tile")
    rows, query_tile = pl.ds((tile * warpgroups + warpgroup) * ROWS, ROWS), query_tiles.at[warpgroup]
    scale = math.log2(math.e) / math.sqrt(dim)

    # Page ids and mask words are read a step or more before they are needed, so a read may overshoot.
    def page_at(column: Array) -> Array:
        return table[sequence, jnp.minimum(column, table.shape[1] - 1)]

    def words_at(column: Array) -> _Words:
        words = masks.at[sequence, jnp.clip(column - first_masked, 0, masks.shape[1] - 1)]
        return [plgpu.load(words.at[half, rows], layout=BY_ROW, optimized=False) for half in range(2)]

    def fetch(page: Array, stage: Array | int) -> None:
        for kind, buffers in enumerate([keys, values]):
            plgpu.copy_gmem_to_smem(pool.at[layer, page, kind, kv_head], buffers.at[stage], page_ready.at[stage])

    def refill(page: Array, stage: Array) -> None:
        if warpgroups == 2:
            pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(page_used.at[stage]))
            pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(page_used.at[stage]))
        pl.when(warpgroup == 0)(lambda: fetch(page, stage))

    def clean(stage: Array, written: Array) -> None:
        """A weight of zero does not cancel a stale NaN."""

        @pl.when(warpgroup == 0)
        def _() -> None:
            slot = plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE, dim), 0, layout=plgpu.Layout.WGMMA)
            values[stage] = jnp.where(slot < written, values[stage], 0)
            plgpu.commit_smem()
            plgpu.barrier_arrive(page_cleaned)

        plgpu.barrier_wait(page_cleaned)

    def step(index: Array, carry: _Carry) -> _Carry:
        weighted, top, total, words = carry
        stage, column = lax.rem(index, _STAGES), split + index * splits
        later_page, next_words = page_at(column + _STAGES * splits), words_at(column + splits)
        plgpu.barrier_wait(page_ready.at[stage])
        written = end - column * PAGE_SIZE
        pl.when(written < PAGE_SIZE)(lambda: clean(stage, written))

        def multiply(product: Ref) -> Array:
            plgpu.wgmma(product, query_tile, keys.at[stage].transpose((1, 0)))
            return product[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, PAGE_SIZE), jnp.float32))
        scores = lax.cond(column < whole, lambda: scores, lambda: jnp.where(_bits(words), scores, -jnp.inf))
        new_top = jnp.maximum(top, scores.max(axis=1) * scale)
        weights, fade = jnp.exp2(scores * scale - across(new_top, PAGE_SIZE)), jnp.exp2(top - new_top)
        weighted = pl.run_state(lambda product: plgpu.wgmma(product, weights.astype(values.dtype), values.at[stage]))(
            plgpu.ACC.init(weighted * across(fade, dim))
        )
        pl.when(index + _STAGES < steps)(lambda: refill(later_page, stage))
        return weighted, new_top, total * fade + weights.sum(axis=1), next_words

    first_pages, layer = [page_at(split + stage * splits) for stage in range(_STAGES)], layer_index[0]
    first_masked, whole, seen, end = (bounds[sequence, tile, index] for index in range(4))
    plgpu.copy_gmem_to_smem(queries.at[head, rows], query_tile, queries_ready.at[warpgroup])
    steps = lax.div(seen - split + splits - 1, splits)
    for stage, page in enumerate(first_pages):
        pl.when((warpgroup == 0) & (stage < steps))(functools.partial(fetch, page, stage))

    start = (
        plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full(ROWS, _FLOOR, jnp.float32), BY_ROW),
        plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), BY_ROW),
        words_at(split),
    )
    plgpu.barrier_wait(queries_ready.at[warpgroup])
    weighted, top, total, _ = lax.fori_loop(0, steps, step, start)

    total = jnp.maximum(total, 1e-30)  # a query that sees nothing gets zeros
    query_tile[...] = (weighted * across(1 / total, dim)).astype(query_tile.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(query_tile, parts.at[split, head, rows])
    log_totals[split, head, rows] = top + jnp.log2(total)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _bits(words: _Words) -> Bool[Array, "rows page"]:
    low, high = (across(word, PAGE_SIZE) for word in words)
    slot = plgpu.broadcasted_iota(jnp.uint32, low.shape, 1, layout=plgpu.Layout.WGMMA)
    return lax.shift_right_logical(jnp.where(slot < WORD, low, high), slot & (WORD - 1)) & 1 == 1
