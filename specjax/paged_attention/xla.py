"""Paged attention in plain XLA, for any device and dtype."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.device import device_profile
from specjax.paged_attention.masks import View, visible
from specjax.paged_attention.pages import SPARE_PAGE, pages_for
from specjax.paged_attention.pool import Pool

_FLOOR = -1e30  # a finite stand-in for the maximum of no scores, which keeps `exp` away from inf - inf

type _Softmax = tuple[Float[Array, "B Hkv G Q D"], Float[Array, "B Hkv G Q"], Float[Array, "B Hkv G Q"]]


def attend(
    queries: Float[Array, "B Q H D"], pool: Pool, layer: Int[Array, ""], view: View, scale: float
) -> Float[Array, "B Q H D"]:
    """An online softmax over a few pages at a time, which stops at the end of the longest row."""
    batch, count, heads, dim = queries.shape
    _, num_pages, _, kv_heads, page_size, _ = pool.data.shape
    grouped = queries.reshape(batch, count, kv_heads, heads // kv_heads, dim).transpose(0, 2, 3, 1, 4)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None

    stride = min(_pages_per_step(batch, count), view.table.shape[1])
    span = stride * page_size
    table = jnp.pad(view.table, [(0, 0), (0, -view.table.shape[1] % stride)], constant_values=SPARE_PAGE)
    end = view.prefix + view.extent

    def step(index: Int[Array, ""], carry: _Softmax) -> _Softmax:
        weighted, top, total = carry
        slots = index * span + jnp.arange(span)
        pages = layer * num_pages + lax.dynamic_slice_in_dim(table, index * stride, stride, axis=1)
        key_tiles = pages[:, None] * 2 * kv_heads + jnp.arange(kv_heads)[:, None]
        keys, values = (
            pool.tiles(ids).astype(queries.dtype).reshape(batch, kv_heads, span, dim)
            for ids in (key_tiles, key_tiles + kv_heads)
        )
        # A weight of zero does not cancel a stale NaN.
        values = jnp.where((slots < end[:, None])[:, None, :, None], values, 0)

        scores = jnp.einsum("bhgqd,bhsd->bhgqs", grouped, keys, precision=precision, preferred_element_type=jnp.float32)
        scores = jnp.where(visible(view, slots)[:, None, None], scores * scale, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1))
        weights, fade = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        update = jnp.einsum(
            "bhgqs,bhsd->bhgqd",
            weights.astype(values.dtype),
            values,
            precision=precision,
            preferred_element_type=jnp.float32,
        )
        return weighted * fade[..., None] + update, new_top, total * fade + weights.sum(axis=-1)

    zeros = jnp.zeros(grouped.shape[:-1], jnp.float32)
    start = (jnp.zeros(grouped.shape, jnp.float32), zeros + _FLOOR, zeros)
    if stride == table.shape[1]:
        weighted, _, total = step(jnp.int32(0), start)
    else:
        weighted, _, total = lax.fori_loop(0, pages_for(end.max(), span), step, start)
    out = weighted / jnp.where(total == 0, 1, total)[..., None]
    return out.transpose(0, 3, 1, 2, 4).reshape(queries.shape).astype(queries.dtype)


def _pages_per_step(batch: int, queries: int) -> int:
    """A step is a dozen launches on a GPU, so it has to be large there. On a CPU it should stay in the cache."""
    if device_profile().is_cpu:
        return 4
    return max(4, 32 // (batch * pages_for(queries, 256)))
