"""A warpgroup's running softmax for 64 rows of queries, over pages that are brought to shared memory for it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specjax.kernels.sm90 import BY_ROW, EIGHT_ROWS, ROWS, SWIZZLED, Ref, across
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.sm90.block import Block, Words
from specjax.paged_attention.sm90.fold import FLOOR, Fold, over_lanes

type Borrow = Callable[[Array], AbstractContextManager[tuple[Ref, Ref]]]  # lends a step's keys and values


def page_stages(dim: int) -> int:
    """How many 16-bit pages a block holds at once. Three of the widest would leave no room for its queries."""
    return 3 if dim <= 128 else 2


def tile_scratch(warpgroups: int, stages: int, dim: int, dtype: jnp.dtype) -> dict[str, Any]:
    """Room for each warpgroup's queries, and for this many pages."""
    operand = functools.partial(plgpu.SMEM, dtype=dtype, transforms=SWIZZLED)
    return {
        "query_tiles": operand((warpgroups, ROWS, dim)),
        "keys": operand((stages, PAGE_SIZE, dim)),
        "values": operand((stages, PAGE_SIZE, dim)),
        "queries_ready": plgpu.Barrier(num_barriers=warpgroups),
    }


def fetch_queries(block: Block, query_tiles: Ref, queries_ready: Ref) -> None:
    warpgroup, rows = _own_rows(block, query_tiles)
    plgpu.copy_gmem_to_smem(block.queries.at[rows], query_tiles.at[warpgroup], queries_ready.at[warpgroup])


def attend_rows(block: Block, query_tiles: Ref, queries_ready: Ref, borrow: Borrow, ones: Ref | None = None) -> None:
    """Follows `fetch_queries`."""
    warpgroup, rows = _own_rows(block, query_tiles)
    query_tile = query_tiles.at[warpgroup]
    spread = functools.partial(across, columns=query_tiles.shape[-1])
    ready = queries_ready.at[warpgroup]
    fold = running_softmax(block, query_tile, ready, rows, borrow, None if ones is None else ones.at[warpgroup])
    if block.near is not None:
        plgpu.copy_gmem_to_smem(block.near[0].at[rows], query_tile, ready)
        log_total = plgpu.load(block.near[1].at[rows], layout=BY_ROW, optimized=False)
        plgpu.barrier_wait(ready)
        fold = fold.add((plgpu.load(query_tile, layout=plgpu.Layout.WGMMA), log_total), spread)

    query_tile[...], block.log_total[rows] = fold.part(spread, query_tile.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(query_tile, block.part.at[rows])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def running_softmax(block: Any, query_tile: Ref, ready: Ref, rows: Any, borrow: Borrow, ones: Ref | None) -> Fold:
    """With room for `ones`, the tensor cores sum the weights too, in the order that `narrow.py` can match."""
    dim = query_tile.shape[-1]
    spread = functools.partial(across, columns=dim)

    def step(index: Array, carry: tuple[Fold, Words]) -> tuple[Fold, Words]:
        (weighted, total, top), words = carry
        next_words = block.words(index + 1, rows, BY_ROW)
        with borrow(index) as (keys, values):

            def multiply(product: Ref) -> Array:
                plgpu.wgmma(product, query_tile, keys.transpose((1, 0)))
                return product[...]

            scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, PAGE_SIZE), jnp.float32))
            scores = block.masked(index, scores, words, slot_axis=1)
            new_top = jnp.maximum(top, scores.max(axis=1) * block.scale)
            weights = jnp.exp2(scores * block.scale - across(new_top, PAGE_SIZE))
            fade = jnp.exp2(top - new_top)
            rounded = weights.astype(values.dtype)
            weighted = add_product(weighted * across(fade, dim), rounded, values)
        if ones is None:
            total = total * fade + weights.sum(axis=1)
        else:
            total = add_product(total * across(fade, 8), rounded, ones.transpose((1, 0)))
        return Fold(weighted, total, new_top), next_words

    def nothing() -> Fold:
        return Fold(
            plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), plgpu.Layout.WGMMA),
            plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), BY_ROW),
            plgpu.layout_cast(jnp.full(ROWS, FLOOR, jnp.float32), BY_ROW),
        )

    def start() -> Fold:
        return nothing().with_sinks(block.sink_logits, rows.start, BY_ROW, spread)

    def attend_lane(first: Array, last: Array, words: Words) -> tuple[Fold, Words]:
        if ones is None:
            return lax.fori_loop(first, last, step, (nothing(), words))
        totals = plgpu.layout_cast(jnp.zeros((ROWS, 8), jnp.float32), plgpu.Layout.WGMMA)
        lane, words = lax.fori_loop(first, last, step, (nothing()._replace(total=totals), words))
        return lane._replace(total=lane.total.max(axis=1)), words

    words = block.words(0, rows, BY_ROW)
    if ones is not None:
        ones[...] = plgpu.layout_cast(jnp.ones(ones.shape, ones.dtype), EIGHT_ROWS)
        plgpu.commit_smem()
    plgpu.barrier_wait(ready)
    return over_lanes(block, attend_lane, start, words, spread)


def add_product(total: Array, left: Any, right: Ref) -> Array:
    return pl.run_state(lambda product: plgpu.wgmma(product, left, right))(plgpu.ACC.init(total))


def _own_rows(block: Block, query_tiles: Ref) -> tuple[Array, pl.Slice]:
    warpgroup = lax.axis_index("warpgroup")
    return warpgroup, pl.Slice((block.tile * query_tiles.shape[0] + warpgroup) * ROWS, ROWS)
