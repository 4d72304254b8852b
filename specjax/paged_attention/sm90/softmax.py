"""A warpgroup's running softmax for 64 rows of queries, over pages that are brought to shared memory for it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.sm90 import BY_ROW, ROWS, SWIZZLED, Ref, across
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.sm90.block import FLOOR, Block, Words

type Borrow = Callable[[Array], AbstractContextManager[tuple[Ref, Ref]]]  # lends a step's keys and values
type _Carry = tuple[Float[Array, "rows D"], Float[Array, " rows"], Float[Array, " rows"], Words]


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


def attend_rows(block: Block, query_tiles: Ref, queries_ready: Ref, borrow: Borrow) -> None:
    """Follows `fetch_queries`."""
    warpgroup, rows = _own_rows(block, query_tiles)
    query_tile, dim = query_tiles.at[warpgroup], query_tiles.shape[-1]

    def step(index: Array, carry: _Carry) -> _Carry:
        weighted, top, total, words = carry
        next_words = block.words(index + 1, rows, BY_ROW)
        with borrow(index) as (keys, values):

            def multiply(product: Ref) -> Array:
                plgpu.wgmma(product, query_tile, keys.transpose((1, 0)))
                return product[...]

            scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, PAGE_SIZE), jnp.float32))
            scores = block.masked(index, scores, words, slot_axis=1)
            new_top = jnp.maximum(top, scores.max(axis=1) * block.scale)
            weights, fade = jnp.exp2(scores * block.scale - across(new_top, PAGE_SIZE)), jnp.exp2(top - new_top)
            weighted = pl.run_state(lambda product: plgpu.wgmma(product, weights.astype(values.dtype), values))(
                plgpu.ACC.init(weighted * across(fade, dim))
            )
        return weighted, new_top, total * fade + weights.sum(axis=1), next_words

    start = (
        plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full(ROWS, FLOOR, jnp.float32), BY_ROW),
        plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), BY_ROW),
        block.words(0, rows, BY_ROW),
    )
    plgpu.barrier_wait(queries_ready.at[warpgroup])
    weighted, top, total, _ = lax.fori_loop(0, block.steps, step, start)

    total = jnp.maximum(total, 1e-30)  # a query that sees nothing gets zeros
    query_tile[...] = (weighted * across(1 / total, dim)).astype(query_tile.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(query_tile, block.part.at[rows])
    block.log_total[rows] = top + jnp.log2(total)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _own_rows(block: Block, query_tiles: Ref) -> tuple[Array, pl.Slice]:
    warpgroup = lax.axis_index("warpgroup")
    return warpgroup, pl.Slice((block.tile * query_tiles.shape[0] + warpgroup) * ROWS, ROWS)
