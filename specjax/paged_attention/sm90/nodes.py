"""The near pages of a tree's nodes. A block takes one node, and lays its ancestors where plain decoding would have."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.sm90 import COMPILER_PARAMS, EIGHT_ROWS, ROWS, SWIZZLED, Ref, across, in_eights, store_anyhow
from specjax.paged_attention.masks import RECENT, WORD, Order, View, pack, visible
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.paged_attention.pool import Pool, QuantizedPool
from specjax.paged_attention.sm90.block import Words, bits_of
from specjax.paged_attention.sm90.mask import near_column
from specjax.paged_attention.sm90.merge import fold_lanes, load_part
from specjax.paged_attention.sm90.softmax import running_softmax

_PAGES = 2  # the most that are near to one query
# A node's record has its position within its near pages, their ids, their masks, and its latest keys' addresses.
_POSITION, _IDS, _WORDS, _ADDRESSES = 0, 1, 1 + _PAGES, 1 + 3 * _PAGES


def attend_near(
    queries: Float[Array, "B*Hkv R D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    scale: float,
    *,
    far: tuple[Float[Array, "lanes B*Hkv _ D"], Float[Array, "lanes B*Hkv _"], Array | None] | None = None,
    padded_rows: int = 0,
) -> Any:
    """Each row's part, and the log of its total in `padded_rows` rows, for a kernel that follows.

    Given the `far` lanes and any sink logits, it folds them in, which saves a launch, and returns `[B, Q, H, D]`.
    """
    assert view.order is not None
    heads, rows, dim = queries.shape
    group = rows // view.mask.shape[1]
    size = max(size for size in range(1, ROWS + 1) if group % size == 0)  # the rows of a block
    operand = functools.partial(plgpu.SMEM, dtype=queries.dtype, transforms=SWIZZLED)
    scratch: dict[str, Any] = {
        "query_tile": operand((ROWS, dim)),
        "pages": [operand((_PAGES, PAGE_SIZE, dim))] * 2,  # keys and values
        "ones": operand((8, PAGE_SIZE)) if isinstance(pool, QuantizedPool) else None,
        "latest": plgpu.SMEM((2 * RECENT, dim), queries.dtype),  # keys and then values, each a ring by position
        "logs": plgpu.SMEM((ROWS,), jnp.float32),
        "queries_ready": plgpu.Barrier(num_arrivals=1 + 2 * view.order.depth),
        "page_ready": plgpu.Barrier(num_barriers=_PAGES, num_arrivals=2),
    }
    if isinstance(pool, QuantizedPool):
        pool, view = _widened(pool, layer, view, view.order, queries.dtype)
        layer = jnp.zeros_like(layer)
    batch, count, _ = view.mask.shape
    whole = jax.ShapeDtypeStruct((batch, count, heads // batch * group, dim), queries.dtype)
    part = (
        jax.ShapeDtypeStruct((heads, rows + -rows % 8, dim), queries.dtype),
        jax.ShapeDtypeStruct((heads, padded_rows), jnp.float32),
    )
    return plgpu.kernel(
        functools.partial(_kernel, size=size, group=group, scale=math.log2(math.e) * scale),
        out_type=whole if far else part,
        scratch_types=scratch,
        grid=(heads * rows // size,),
        grid_names=("block",),
        kernel_name="paged_attention_nodes",
        compiler_params=COMPILER_PARAMS,
    )(in_eights(queries.reshape(-1, size, dim)), pool.data, layer[None], _records(pool, view), far)


def _records(pool: Pool, view: View) -> Int[Array, "B N _"]:
    """They depend on no layer, so XLA computes them once for a forward pass."""
    order = view.order
    assert order is not None
    batch, count = order.positions.shape
    start = PAGE_SIZE * near_column(order.positions)[..., None]
    positions = start + jnp.arange(_PAGES * PAGE_SIZE)
    seen = visible(view, order.slots_of(positions)) & (positions <= order.positions[..., None])
    slots = jnp.concatenate([positions[..., ::PAGE_SIZE], order.slots], axis=-1).reshape(batch, -1)
    addresses = pool.locate(view.table, slots, slots >= 0).reshape(batch, count, -1)
    fields = [
        order.positions[..., None] - start,
        addresses[..., :_PAGES] // PAGE_SIZE,
        lax.bitcast_convert_type(pack(seen), jnp.int32),
        addresses[..., _PAGES:],
    ]
    return jnp.concatenate(fields, axis=-1).astype(jnp.int32)


def _widened(pool: Pool, layer: Int[Array, ""], view: View, order: Order, dtype: jnp.dtype) -> tuple[Pool, View]:
    """A 16-bit copy of the few pages that any node needs. Page 0 is as spare in it as in any pool."""
    batch, count = order.positions.shape
    _, num_pages, _, kv_heads, _, _ = pool.data.shape
    width = pages_for(RECENT + count, PAGE_SIZE) + 1
    first = near_column(order.positions[:, :1])
    pages = jnp.take_along_axis(view.table, first + jnp.arange(width), axis=1, mode="clip")
    tiles = (layer * num_pages + jnp.pad(pages.ravel(), (1, 0)))[:, None] * 2 * kv_heads + jnp.arange(2 * kv_heads)
    data = pool.tiles(tiles.reshape(1, -1, 2, kv_heads)).astype(dtype)
    offsets = jnp.arange(view.table.shape[1]) - first
    table = jnp.where((offsets >= 0) & (offsets < width), 1 + width * jnp.arange(batch)[:, None] + offsets, 0)
    return Pool(data), view.replace(table=table)


class _Node:
    """Stands in for a `Block`. All of its rows have one mask."""

    folds = False

    def __init__(self, record: Ref, scale: float) -> None:
        self.scale = scale
        self.position = record[_POSITION]
        self.steps = lax.div(self.position, PAGE_SIZE) + 1
        self._words = [record[_WORDS + index].astype(jnp.uint32) for index in range(2 * _PAGES)]

    def words(self, step: Array | int, rows: None, layout: Any) -> Words:
        return []

    def word(self, step: Array, half: int) -> Array:
        return jnp.where(step == 0, self._words[half], self._words[2 + half])

    def masked(self, step: Array, scores: Float[Array, "_ _"], words: Words, *, slot_axis: int) -> Float[Array, "_ _"]:
        seen = bits_of(self.word(step, 0), self.word(step, 1), scores.shape, slot_axis, plgpu.Layout.WGMMA)
        return jnp.where(seen, scores, -jnp.inf)


def _kernel(
    queries: Ref,
    data: Ref,
    layer: Ref,
    records: Ref,
    far: tuple[Ref, Ref, Ref | None] | None,
    *outputs: Ref,
    query_tile: Ref,
    pages: list[Ref],
    ones: Ref | None,
    latest: Ref,
    logs: Ref,
    queries_ready: Ref,
    page_ready: Ref,
    size: int,
    group: int,
    scale: float,
) -> None:
    _, count, fields = records.shape
    kv_heads = data.shape[3]
    dim = query_tile.shape[1]
    depth = fields - _ADDRESSES
    block = lax.axis_index("block")
    head = lax.div(block * size, count * group)
    first_row = lax.rem(block * size, count * group)
    record = records.at[lax.div(head, kv_heads), lax.div(first_row, group)]
    kv_head = lax.rem(head, kv_heads)

    node = _Node(record, scale)
    ids = [record[_IDS + step] for step in range(_PAGES)]
    addresses = [record[_ADDRESSES + back] for back in range(depth)]
    own_layer = data.at[layer[0]]

    def fetch(step: int) -> None:
        for kind in range(2):
            plgpu.copy_gmem_to_smem(own_layer.at[ids[step], kind, kv_head], pages[kind].at[step], page_ready.at[step])

    # The offset is computed, since a fixed slice may not overshoot a short group.
    plgpu.copy_gmem_to_smem(queries.at[block, pl.ds(block * 0, ROWS)], query_tile, queries_ready)
    for step in range(_PAGES):
        pl.when(step < node.steps)(functools.partial(fetch, step))
    for back, address in enumerate(addresses):
        slot = pl.ds(lax.rem(address, PAGE_SIZE), 1)
        place = (node.position - back) & (RECENT - 1)
        for kind in range(2):
            source = own_layer.at[lax.div(address, PAGE_SIZE), kind, kv_head, slot]
            plgpu.copy_gmem_to_smem(source, latest.at[pl.ds(kind * RECENT + place, 1)], queries_ready)

    @contextlib.contextmanager
    def borrow(step: Array) -> Iterator[tuple[Ref, Ref]]:
        load = functools.partial(plgpu.load, layout=EIGHT_ROWS, optimized=False)
        slot = plgpu.broadcasted_iota(jnp.int32, (WORD, dim), 0, layout=EIGHT_ROWS)
        plgpu.barrier_wait(page_ready.at[step])
        patched = []
        for kind in range(2):
            moved = load(latest.at[pl.ds(kind * RECENT, RECENT)])
            for half in range(2):
                target = pages[kind].at[step, pl.ds(half * WORD, WORD)]
                back = node.position - step * PAGE_SIZE - half * WORD - slot
                entries = jnp.where((back >= 0) & (back < depth), moved, load(target))
                if kind == 1:  # a weight of zero does not cancel a stale NaN
                    seen = lax.shift_right_logical(node.word(step, half), slot.astype(jnp.uint32)) & 1 == 1
                    entries = jnp.where(seen, entries, 0)
                patched.append((target, entries))
        for target, entries in patched:
            store_anyhow(target, entries)
        plgpu.commit_smem()
        yield pages[0].at[step], pages[1].at[step]

    # These are read while the pages are on their way.
    folds = [fold_lanes(*far, head, first_row + start) for start in range(0, size, 8)] if far else []
    spread = functools.partial(across, columns=dim)
    result, log_total = running_softmax(node, query_tile, queries_ready, None, borrow, ones).part(spread, latest.dtype)
    store_anyhow(latest, result)
    store_anyhow(logs, log_total)
    for index, fold in enumerate(folds):
        eight = pl.ds(8 * index, 8)
        fold = fold.add(load_part(latest.at[eight], logs.at[eight]), spread)
        store_anyhow(latest.at[eight], fold.part(spread, latest.dtype)[0])
    plgpu.commit_smem()

    if far:
        [out] = outputs
        query_heads = pl.ds(kv_head * group + lax.rem(first_row, group), size)
        plgpu.copy_smem_to_gmem(
            latest.at[:size], out.at[lax.div(head, kv_heads), lax.div(first_row, group), query_heads]
        )
    else:
        parts, log_totals = outputs
        plgpu.copy_smem_to_gmem(latest.at[:size], parts.at[head, pl.ds(first_row, size)])
        for row, value in enumerate([logs[row] for row in range(size)]):
            log_totals[head, first_row + row] = value
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
