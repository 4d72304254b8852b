"""Attention over 8-bit pages for trees and prefill. One more warpgroup widens each page for those that multiply."""

import contextlib
from collections.abc import Iterator

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specjax.kernels.sm90 import ROWS, SWIZZLED, Ref
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.sm90.block import Block, Kernel
from specjax.paged_attention.sm90.codes import KEYS, VALUES, Ring
from specjax.paged_attention.sm90.softmax import attend_rows, fetch_queries, page_stages, tile_scratch


def kernel(warpgroups: int, dim: int, dtype: jnp.dtype) -> Kernel:
    if dim > 128:
        warpgroups = 1  # a third warpgroup would leave each too few registers for a running sum this wide
    stages = page_stages(dim)
    scratch = tile_scratch(warpgroups, stages, dim, dtype) | {
        "ring": Ring.scratch(dim),
        "ones": plgpu.SMEM((warpgroups, 8, PAGE_SIZE), dtype, transforms=SWIZZLED),
        "page_ready": plgpu.Barrier(num_barriers=stages),
        "page_used": plgpu.Barrier(num_barriers=stages, num_arrivals=warpgroups),
    }
    return Kernel(_body, scratch, warpgroups * ROWS, warpgroups + 1)


def _body(
    block: Block,
    *,
    query_tiles: Ref,
    keys: Ref,
    values: Ref,
    ring: Ring,
    ones: Ref,
    queries_ready: Ref,
    page_ready: Ref,
    page_used: Ref,
) -> None:
    stages = keys.shape[0]

    def widen() -> None:
        ring.start(block)

        @pl.loop(0, block.steps)
        def _(step: Array) -> None:
            stage = lax.rem(step, stages)
            with ring.holding(block, step):
                widened = [ring.widened(block, step, kind) for kind in (KEYS, VALUES)]
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(page_used.at[stage]))
                keys[stage], values[stage] = widened
                plgpu.commit_smem()
                plgpu.barrier_arrive(page_ready.at[stage])

    @contextlib.contextmanager
    def borrow(step: Array) -> Iterator[tuple[Ref, Ref]]:
        stage = lax.rem(step, stages)
        plgpu.barrier_wait(page_ready.at[stage])
        yield keys.at[stage], values.at[stage]
        pl.when(step + stages < block.steps)(lambda: plgpu.barrier_arrive(page_used.at[stage]))

    def multiply() -> None:
        fetch_queries(block, query_tiles, queries_ready)
        attend_rows(block, query_tiles, queries_ready, borrow, ones)

    lax.cond(lax.axis_index("warpgroup") == query_tiles.shape[0], widen, multiply)
