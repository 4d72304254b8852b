"""Paged attention for Hopper GPUs, in Pallas Mosaic GPU: the choice of a kernel, and the one for 16-bit pages."""

import contextlib
import functools
from collections.abc import Iterator

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.sm90 import ROWS, Ref
from specjax.paged_attention.masks import View
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool, QuantizedPool
from specjax.paged_attention.sm90 import narrow, wide
from specjax.paged_attention.sm90.block import Block, Kernel
from specjax.paged_attention.sm90.launch import launch
from specjax.paged_attention.sm90.softmax import attend_rows, fetch_queries, page_stages, tile_scratch


@lowered_once("scale")
def attend(
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    sink_logits: Float[Array, " H"] | None,
    *,
    scale: float,
) -> Float[Array, "B Q H D"]:
    _, count, heads, dim = queries.shape
    rows = count * heads // pool.data.shape[3]
    warpgroups = 1 if rows <= ROWS else 2
    if not isinstance(pool, QuantizedPool):
        kernel = _kernel(warpgroups, dim, queries.dtype)
    elif rows <= narrow.MOST_ROWS and not (view.order and view.order.depth):
        kernel = narrow.kernel(rows, dim, queries.dtype)
    else:
        kernel = wide.kernel(warpgroups, dim, queries.dtype)
    return launch(kernel, queries, pool, layer, view, scale, sink_logits)


def _kernel(warpgroups: int, dim: int, dtype: jnp.dtype) -> Kernel:
    stages = page_stages(dim)
    scratch = tile_scratch(warpgroups, stages, dim, dtype) | {
        "page_ready": plgpu.Barrier(num_barriers=stages, num_arrivals=2),
        "page_used": plgpu.Barrier(num_barriers=stages),
        "page_cleaned": plgpu.Barrier(),
    }
    return Kernel(_body, scratch, warpgroups * ROWS, warpgroups)


def _body(
    block: Block,
    *,
    query_tiles: Ref,
    keys: Ref,
    values: Ref,
    queries_ready: Ref,
    page_ready: Ref,
    page_used: Ref,
    page_cleaned: Ref,
) -> None:
    warpgroups, _, dim = query_tiles.shape
    stages = keys.shape[0]
    warpgroup = lax.axis_index("warpgroup")

    def fetch(page: Array, stage: Array | int) -> None:
        for kind, buffers in enumerate([keys, values]):
            source = block.pool.data.at[block.layer, page, kind, block.kv_head]
            plgpu.copy_gmem_to_smem(source, buffers.at[stage], page_ready.at[stage])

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

    @contextlib.contextmanager
    def borrow(step: Array) -> Iterator[tuple[Ref, Ref]]:
        stage = lax.rem(step, stages)
        later_page = block.page(step + stages)
        written = block.written(step)
        plgpu.barrier_wait(page_ready.at[stage])
        pl.when(written < PAGE_SIZE)(lambda: clean(stage, written))
        yield keys.at[stage], values.at[stage]
        pl.when(step + stages < block.steps)(lambda: refill(later_page, stage))

    first_pages = [block.page(stage) for stage in range(stages)]
    fetch_queries(block, query_tiles, queries_ready)
    for stage, page in enumerate(first_pages):
        pl.when((warpgroup == 0) & (stage < block.steps))(functools.partial(fetch, page, stage))
    attend_rows(block, query_tiles, queries_ready, borrow)
