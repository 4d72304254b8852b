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

from specjax.kernels import sm90
from specjax.kernels.sm90 import COMPILER_PARAMS, ROWS, SWIZZLED, Ref, across, in_eights, store_anyhow
from specjax.paged_attention.masks import RECENT, Order, View, pack, visible
from specjax.paged_attention.pages import PAGE_SIZE, SPARE_PAGE, pages_for
from specjax.paged_attention.pool import Pool, QuantizedPool
from specjax.paged_attention.sm90 import gather
from specjax.paged_attention.sm90.block import Words, bits_of
from specjax.paged_attention.sm90.mask import near_column
from specjax.paged_attention.sm90.merge import fold_lanes, load_part
from specjax.paged_attention.sm90.softmax import running_softmax

_PAGES = 2  # the most that are near to one query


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
    pages = operand((_PAGES, PAGE_SIZE, dim))
    scratch: dict[str, Any] = {
        # A tile's unused rows lie over the keys, which lets a third block share an SM.
        "operands": sm90.overlaid(operand((ROWS, dim)), (operand((size + -size % 8, dim)), pages, pages)),
        "ones": operand((8, PAGE_SIZE)) if isinstance(pool, QuantizedPool) else None,
        "results": plgpu.SMEM((size + -size % 8, dim), queries.dtype),
        "logs": plgpu.SMEM((ROWS,), jnp.float32),
        "queries_ready": plgpu.Barrier(),
    }
    if isinstance(pool, QuantizedPool):
        pool, view = widened_near_pages(pool, layer, view, view.order, queries.dtype)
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
    )(in_eights(queries.reshape(-1, size, dim)), pool.data, layer[None], *near_records(pool, view), far)


def near_records(pool: Pool, view: View) -> tuple[Int[Array, "B N 5"], Int[Array, "B N 128"]]:
    """For each node, how many near pages it has and their masks, and where in a layer each of their keys lies.

    They depend on no layer, so XLA computes them once for a forward pass.
    """
    order = view.order
    assert order is not None
    start = PAGE_SIZE * near_column(order.positions)[..., None]
    positions = start + jnp.arange(_PAGES * PAGE_SIZE)
    slots = order.slots_of(positions)
    seen = visible(view, slots) & (positions <= order.positions[..., None])
    addresses = pool.locate(view.table, slots.reshape(len(slots), -1), seen.reshape(len(slots), -1)).reshape(
        slots.shape
    )
    pages, offsets = jnp.divmod(addresses, PAGE_SIZE)
    indices = jnp.where(seen & (pages != SPARE_PAGE), pages * 2 * pool.data.shape[3] * PAGE_SIZE + offsets, -1)
    steps = (order.positions[..., None] - start) // PAGE_SIZE + 1
    words = lax.bitcast_convert_type(pack(seen), jnp.int32)
    return jnp.concatenate([steps, words], axis=-1).astype(jnp.int32), indices.astype(jnp.int32)


def widened_near_pages(
    pool: Pool, layer: Int[Array, ""], view: View, order: Order, dtype: jnp.dtype
) -> tuple[Pool, View]:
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
        self.steps = record[0]
        self._words = [record[1 + index].astype(jnp.uint32) for index in range(2 * _PAGES)]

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
    indices: Ref,
    far: tuple[Ref, Ref, Ref | None] | None,
    *outputs: Ref,
    operands: Any,
    ones: Ref | None,
    results: Ref,
    logs: Ref,
    queries_ready: Ref,
    size: int,
    group: int,
    scale: float,
) -> None:
    query_tile, (_, keys, values) = operands
    count = records.shape[1]
    kv_heads = data.shape[3]
    dim = query_tile.shape[1]
    block = lax.axis_index("block")
    head = lax.div(block * size, count * group)
    first_row = lax.rem(block * size, count * group)
    own = lax.div(head, kv_heads), lax.div(first_row, group)
    kv_head = lax.rem(head, kv_heads)

    # The offset is computed, since a fixed slice may not overshoot a short group.
    used = results.shape[0]
    plgpu.copy_gmem_to_smem(queries.at[block, pl.ds(block * 0, used)], query_tile.at[:used], queries_ready)
    node = _Node(records.at[own], scale)
    gather.start_gather(data.at[layer[0], :, :, kv_head], indices.at[own], keys, values)
    folds = []
    if far:  # these are read and added while the pages are on their way
        folds = lax.optimization_barrier([fold_lanes(*far, head, first_row + start) for start in range(0, size, 8)])
    gather.finish_gather()

    @contextlib.contextmanager
    def borrow(step: Array) -> Iterator[tuple[Ref, Ref]]:
        yield keys.at[step], values.at[step]

    spread = functools.partial(across, columns=dim)
    result, log_total = running_softmax(node, query_tile, queries_ready, None, borrow, ones).part(spread, results.dtype)
    query_tile[...] = result  # it is free now, and its layout is much quicker to store to
    store_anyhow(logs, log_total)
    for index, start in enumerate(range(0, size, 8)):
        eight = pl.ds(start, 8)
        part = load_part(query_tile.at[eight], logs.at[eight])
        store_anyhow(
            results.at[eight], (folds[index].add(part, spread).part(spread, results.dtype) if far else part)[0]
        )
    plgpu.commit_smem()

    if far:
        [out] = outputs
        query_heads = pl.ds(kv_head * group + lax.rem(first_row, group), size)
        plgpu.copy_smem_to_gmem(results.at[:size], out.at[*own, query_heads])
    else:
        parts, log_totals = outputs
        plgpu.copy_smem_to_gmem(results.at[:size], parts.at[head, pl.ds(first_row, size)])
        for row, value in enumerate([logs[row] for row in range(size)]):
            log_totals[head, first_row + row] = value
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
