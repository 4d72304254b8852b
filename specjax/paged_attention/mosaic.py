"""Paged attention for Hopper GPUs, in Pallas Mosaic GPU.

A block takes one key head of one sequence, a tile of the queries that read it, and every n-th page. The queries of a
group are rows of the same tile, so a page is fetched once for all of them.
"""

import functools
import math
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.paged_attention.masks import WORD, View
from specjax.paged_attention.mosaic_mask import page_masks
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool

type Ref = Any
type _Softmax = tuple[Float[Array, "rows D"], Float[Array, " rows"], Float[Array, " rows"]]

_SMS = 132
_ROWS = 64  # of one warpgroup's matrix instruction
_FLOOR = -1e30  # a finite stand-in for the maximum of no scores
_BY_ROW = plgpu.Layout.WGMMA.reduce(1)
_SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def attend(queries: Float[Array, "B Q H D"], pool: Pool, layer: Int[Array, ""], view: View) -> Float[Array, "B Q H D"]:
    batch, count, heads, dim = queries.shape
    _, num_pages, _, kv_heads, _, _ = pool.data.shape
    group = heads // kv_heads
    rows = count * group
    warpgroups = 1 if rows <= _ROWS else 2
    tiles = pl.cdiv(rows, warpgroups * _ROWS)
    splits = max(1, min(_SMS // (batch * kv_heads * tiles), view.table.shape[1]))
    stages = 3

    folded = queries.reshape(batch, count, kv_heads, group, dim).swapaxes(1, 2).reshape(-1, rows, dim)
    folded = jnp.pad(folded, [(0, 0), (0, -rows % 8), (0, 0)])
    masks, bounds = page_masks(view, group, warpgroups * _ROWS)
    partial, log_total = plgpu.kernel(
        functools.partial(_kernel, kv_heads=kv_heads),
        out_type=[
            jax.ShapeDtypeStruct((splits * len(folded), *folded.shape[1:]), queries.dtype),
            jax.ShapeDtypeStruct((splits * len(folded), masks.shape[-1]), jnp.float32),
        ],
        scratch_types=[
            plgpu.SMEM((warpgroups, _ROWS, dim), queries.dtype, transforms=_SWIZZLED),
            plgpu.SMEM((stages, PAGE_SIZE, dim), queries.dtype, transforms=_SWIZZLED),
            plgpu.SMEM((stages, PAGE_SIZE, dim), queries.dtype, transforms=_SWIZZLED),
            plgpu.Barrier(num_barriers=warpgroups),
            plgpu.Barrier(num_barriers=stages, num_arrivals=2),
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(),
        ],
        grid=(tiles, splits, len(folded)),
        grid_names=("tile", "split", "head"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(folded, pool.data.reshape(-1, PAGE_SIZE, dim), (layer * num_pages)[None], view.table, masks, bounds)

    out = partial.reshape(splits, -1, *folded.shape[1:])[:, :, :rows]
    if splits > 1:
        log_total = log_total.reshape(splits, len(folded), -1, 1)[:, :, :rows]
        share = jnp.exp2(log_total - log_total.max(axis=0))
        out = (jnp.sum(out * share, axis=0) / share.sum(axis=0)).astype(queries.dtype)
    return out.reshape(batch, kv_heads, count, group, dim).swapaxes(1, 2).reshape(queries.shape)


def _kernel(
    queries: Ref,
    pool: Ref,
    layer_start: Ref,
    table: Ref,
    masks: Ref,
    bounds: Ref,
    out: Ref,
    log_total: Ref,
    query_tiles: Ref,
    keys: Ref,
    values: Ref,
    queries_ready: Ref,
    page_ready: Ref,
    page_used: Ref,
    page_cleaned: Ref,
    *,
    kv_heads: int,
) -> None:
    warpgroups, _, dim = query_tiles.shape
    stages, splits = keys.shape[0], lax.axis_size("split")
    warpgroup, split, head = lax.axis_index("warpgroup"), lax.axis_index("split"), lax.axis_index("head")
    # Later tiles of a causal chunk see more pages, so they start first.
    tile = lax.axis_size("tile") - 1 - lax.axis_index("tile")
    sequence = lax.div(head, kv_heads)
    rows = pl.ds((tile * warpgroups + warpgroup) * _ROWS, _ROWS)
    query_tile = query_tiles.at[warpgroup]
    scale = math.log2(math.e) / math.sqrt(dim)

    def column(step: Any) -> Array:
        return split + step * splits

    def look_up(step: Any) -> Array:
        return table[sequence, jnp.minimum(column(step), table.shape[1] - 1)]

    plgpu.copy_gmem_to_smem(queries.at[head, rows], query_tile, queries_ready.at[warpgroup])
    first_pages, start = [look_up(step) for step in range(stages)], layer_start[0]
    first_masked, whole, seen, end = (bounds[sequence, tile, index] for index in range(4))
    unmasked_steps, steps = (lax.div(pages - split + splits - 1, splits) for pages in (whole, seen))

    def fetch(page: Array, stage: Any) -> None:
        index = (start + page) * 2 * kv_heads + lax.rem(head, kv_heads)
        plgpu.copy_gmem_to_smem(pool.at[index], keys.at[stage], page_ready.at[stage])
        plgpu.copy_gmem_to_smem(pool.at[index + kv_heads], values.at[stage], page_ready.at[stage])

    for stage, page in enumerate(first_pages):
        pl.when((warpgroup == 0) & (stage < steps))(functools.partial(fetch, page, stage))

    def clean(stage: Array, written: Array) -> None:
        """A weight of zero does not cancel a stale NaN."""

        @pl.when(warpgroup == 0)
        def _() -> None:
            slot = plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE, dim), 0, layout=plgpu.Layout.WGMMA)
            values[stage] = jnp.where(slot < written, values[stage], 0)
            plgpu.commit_smem()
            plgpu.barrier_arrive(page_cleaned)

        plgpu.barrier_wait(page_cleaned)

    def refill(page: Array, stage: Array) -> None:
        if warpgroups == 2:
            pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(page_used.at[stage]))
            pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(page_used.at[stage]))
        pl.when(warpgroup == 0)(lambda: fetch(page, stage))

    def step(index: Array, carry: _Softmax, *, masked: bool) -> _Softmax:
        weighted, top, total = carry
        stage, upcoming = lax.rem(index, stages), look_up(index + stages)
        if masked:
            words = masks.at[sequence, column(index) - first_masked]
            low, high = (plgpu.load(words.at[half, rows], layout=_BY_ROW, optimized=False) for half in range(2))
        plgpu.barrier_wait(page_ready.at[stage])

        def multiply(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, query_tile, keys.at[stage].transpose((1, 0)))
            return accumulator[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((_ROWS, PAGE_SIZE), jnp.float32))
        if masked:
            scores = jnp.where(_bits(low, high), scores, -jnp.inf)
            written = end - column(index) * PAGE_SIZE
            pl.when(written < PAGE_SIZE)(lambda: clean(stage, written))
        new_top = jnp.maximum(top, scores.max(axis=1) * scale)
        weights, fade = jnp.exp2(scores * scale - _across(new_top, PAGE_SIZE)), jnp.exp2(top - new_top)
        weighted = pl.run_state(lambda sum_: plgpu.wgmma(sum_, weights.astype(values.dtype), values.at[stage]))(
            plgpu.ACC.init(weighted * _across(fade, dim))
        )
        pl.when(index + stages < steps)(lambda: refill(upcoming, stage))
        return weighted, new_top, total * fade + weights.sum(axis=1)

    carry = (
        plgpu.layout_cast(jnp.zeros((_ROWS, dim), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full(_ROWS, _FLOOR, jnp.float32), _BY_ROW),
        plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), _BY_ROW),
    )
    plgpu.barrier_wait(queries_ready.at[warpgroup])
    carry = lax.fori_loop(0, unmasked_steps, functools.partial(step, masked=False), carry)
    weighted, top, total = lax.fori_loop(unmasked_steps, steps, functools.partial(step, masked=True), carry)

    total = jnp.maximum(total, 1e-30)
    destination = split * lax.axis_size("head") + head
    query_tile[...] = (weighted * _across(1 / total, dim)).astype(query_tile.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(query_tile, out.at[destination, rows])
    log_total[destination, rows] = top + jnp.log2(total)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _across(x: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(x, (_ROWS, columns), [0])


def _bits(low: Array, high: Array) -> Array:
    slot = plgpu.broadcasted_iota(jnp.uint32, (_ROWS, PAGE_SIZE), 1, layout=plgpu.Layout.WGMMA)
    word = jnp.where(slot < WORD, _across(low, PAGE_SIZE), _across(high, PAGE_SIZE))
    return lax.shift_right_logical(word, slot & (WORD - 1)) & 1 == 1
