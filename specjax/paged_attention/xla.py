"""Paged attention in plain XLA, for any device and dtype.

Each run of four pages has a softmax of its own, and these are added up in order. Given an `Order`, a 16-bit query
leaves out its latest keys there, and gathers them by position for one last run. So no sum depends on a tree's slots.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.kernels.device import device_profile
from specjax.kernels.invariant import batched_dot, exact_sum, is_half, settled, stored
from specjax.paged_attention.masks import RECENT, Order, View, distances, visible
from specjax.paged_attention.pages import SPARE_PAGE, pages_for
from specjax.paged_attention.pool import Pool

_FLOOR = -1e30  # a finite stand-in for the maximum of no scores, which keeps `exp` away from inf - inf
_RUN = 4  # pages; it divides `Pool.lanes`


class _Softmax(NamedTuple):
    """Both sums are over two to the power `top`, which is a whole number, so that rescaling them is exact."""

    weighted: Float[Array, "... rows D"]
    total: Float[Array, "... rows 1"]
    top: Float[Array, "... rows 1"]


def attend(
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    scale: float,
    sink_logits: Float[Array, " H"] | None = None,
    distance_bias: Float[Array, "H R"] | None = None,
) -> Float[Array, "B Q H D"]:
    """It takes a few runs at a time, and stops at the end of the longest row."""
    batch, count, heads, dim = queries.shape
    _, num_pages, _, kv_heads, page_size, _ = pool.data.shape
    group = heads // kv_heads
    order = view.order if is_half(queries.dtype) else None
    rows = queries.reshape(batch, count, kv_heads, group, dim).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)

    runs = min(_runs_per_step(batch, count), pages_for(view.table.shape[1], _RUN))
    stride = runs * _RUN
    table = jnp.pad(view.table, [(0, 0), (0, -view.table.shape[1] % stride)], constant_values=SPARE_PAGE)
    end = view.prefix + view.extent

    def step(index: Int[Array, ""], so_far: _Softmax) -> _Softmax:
        slots = index * stride * page_size + jnp.arange(stride * page_size)
        pages = lax.dynamic_slice_in_dim(table, index * stride, stride, axis=1)
        tiles = (layer * num_pages + pages).reshape(-1, 1, _RUN) * 2 * kv_heads + jnp.arange(kv_heads)[:, None]
        keys, values = (
            pool.tiles(ids).astype(queries.dtype).reshape(batch * runs, kv_heads, -1, dim)
            for ids in (tiles, tiles + kv_heads)
        )
        written = (slots < end[:, None]) & jnp.repeat(pages != SPARE_PAGE, page_size, axis=1)
        seen = visible(view, slots)
        if order is not None:
            seen &= slots <= order.positions[..., None] - RECENT
        seen = jnp.repeat(seen, group, axis=1).reshape(batch, count * group, runs, -1).swapaxes(1, 2)
        bias = None
        if distance_bias is not None:
            by_head = distance_bias.at[:, distances(view, slots)].get(mode="clip")
            by_row = by_head.reshape(kv_heads, group, batch, count, runs, -1).transpose(2, 4, 0, 3, 1, 5)
            bias = by_row.reshape(batch * runs, kv_heads, count * group, -1)
        parts = _softmax(
            jnp.repeat(rows, runs, axis=0),
            keys,
            jnp.where(written.reshape(batch * runs, 1, -1, 1), values, 0),  # a weight of zero does not cancel a NaN
            seen.reshape(batch * runs, 1, count * group, -1),
            scale,
            bias,
        )
        by_run = [jnp.unstack(field.reshape(batch, runs, *field.shape[1:]), axis=1) for field in parts]
        return _added([so_far, *(_Softmax(*fields) for fields in zip(*by_run, strict=True))])

    zeros = jnp.zeros((*rows.shape[:-1], 1), jnp.float32)
    result = _Softmax(jnp.zeros(rows.shape, jnp.float32), zeros, zeros + _FLOOR)
    if stride == table.shape[1]:
        result = step(jnp.int32(0), result)
    else:
        result = lax.fori_loop(0, pages_for(end.max(), stride * page_size), step, result)
    if order is not None:
        result = _added([result, _recent(queries, pool, layer, view, order, scale, distance_bias)])
    if sink_logits is not None:
        result = _added([result, _sink(jnp.tile(sink_logits.reshape(kv_heads, group), count)[..., None])])
    out = result.weighted * (1 / jnp.where(result.total == 0, 1, result.total))
    out = out.reshape(batch, kv_heads, count, group, dim).swapaxes(1, 2)
    return stored(out.reshape(queries.shape).astype(queries.dtype))


def _recent(
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    order: Order,
    scale: float,
    distance_bias: Float[Array, "H R"] | None,
) -> _Softmax:
    batch, count, _, dim = queries.shape
    kv_heads = pool.data.shape[3]
    slots = order.slots_of(order.positions[..., None] + jnp.arange(1 - RECENT, 1))
    seen = visible(view, slots)
    addresses = pool.locate(view.table, slots.reshape(batch, -1), seen.reshape(batch, -1))
    entries = pool.read_layer(layer, addresses.reshape(batch * count, RECENT)).astype(queries.dtype)
    keys, values = entries.transpose(2, 0, 3, 1, 4)
    seen = seen.reshape(batch * count, 1, 1, RECENT)
    values = jnp.where(seen.swapaxes(2, 3), values, 0)
    bias = None
    if distance_bias is not None:
        bias = distance_bias.at[:, jnp.arange(RECENT)[::-1]].get(mode="clip").reshape(1, kv_heads, -1, RECENT)
    parts = _softmax(queries.reshape(batch * count, kv_heads, -1, dim), keys, values, seen, scale, bias)
    by_query = (field.reshape(batch, count, kv_heads, -1, field.shape[-1]).swapaxes(1, 2) for field in parts)
    return _Softmax(*(field.reshape(batch, kv_heads, -1, field.shape[-1]) for field in by_query))


def _softmax(
    queries: Float[Array, "N Hkv rows D"],
    keys: Float[Array, "N Hkv S D"],
    values: Float[Array, "N Hkv S D"],
    seen: Bool[Array, "N 1 #rows S"],
    scale: float,
    bias: Float[Array, "#N Hkv rows S"] | None,
) -> _Softmax:
    scores = settled(batched_dot("...qd,...sd->...qs", queries, keys) * (scale * math.log2(math.e)))
    if bias is not None:
        scores += settled(bias.astype(jnp.float32) * math.log2(math.e))
    scores = jnp.where(seen, scores, -jnp.inf)
    top = jnp.maximum(jnp.ceil(scores.max(axis=-1, keepdims=True)), _FLOOR)
    weights = stored(jnp.exp2(scores - top).astype(values.dtype))
    total = exact_sum(weights.astype(jnp.float32)) if is_half(weights.dtype) else weights.sum(axis=-1)
    return _Softmax(batched_dot("...qs,...sd->...qd", weights, values), total[..., None], top)


def _sink(logits: Float[Array, "Hkv rows 1"]) -> _Softmax:
    """One key with this score, and a value of zero."""
    scores = settled(logits.astype(jnp.float32) * math.log2(math.e))
    top = jnp.maximum(jnp.ceil(scores), _FLOOR)
    return _Softmax(jnp.zeros_like(top), settled(jnp.exp2(scores - top)), top)


def _added(parts: list[_Softmax]) -> _Softmax:
    top = parts[0].top
    for part in parts[1:]:
        top = jnp.maximum(top, part.top)
    shares = [_power_of_two(part.top - top) for part in parts]
    weighted = parts[0].weighted * shares[0]
    total = parts[0].total * shares[0]
    for part, share in zip(parts[1:], shares[1:], strict=True):
        weighted += part.weighted * share
        total += part.total * share
    return _Softmax(weighted, total, top)


def _power_of_two(exponent: Float[Array, "..."]) -> Float[Array, "..."]:
    """Exactly, for a whole exponent up to 0."""
    return lax.bitcast_convert_type((jnp.maximum(exponent, -127).astype(jnp.int32) + 127) << 23, jnp.float32)


def _runs_per_step(batch: int, queries: int) -> int:
    """A step is a dozen launches on a GPU, so it has to be large there. On a CPU it should stay in the cache."""
    if device_profile().is_cpu:
        return 1
    return max(1, 8 // (batch * pages_for(queries, 256)))
