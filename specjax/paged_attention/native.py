"""Paged attention and the cache write on a CPU, by the kernels in kernels/native/src/."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.kernels.native.library import kernel, norm_attributes, or_empty
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.masks import View
from specjax.paged_attention.pool import Pool, QuantizedPool


def attend(
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    scale: float,
    sink_logits: Float[Array, " H"] | None = None,
    distance_bias: Float[Array, "H R"] | None = None,
) -> Float[Array, "B Q H D"]:
    batch, count, heads, dim = queries.shape
    if heads % pool.data.shape[3] or dim != pool.data.shape[5]:
        raise ValueError(f"Queries of shape {queries.shape} cannot read a pool of shape {pool.data.shape}")
    return kernel("specjax_attention", jax.ShapeDtypeStruct(queries.shape, queries.dtype))(
        queries,
        pool.data,
        or_empty(pool.scales if isinstance(pool, QuantizedPool) else None),
        layer.astype(jnp.int32),
        jnp.broadcast_to(view.table, (batch, view.table.shape[1])).astype(jnp.int32),
        jnp.broadcast_to(view.prefix, batch).astype(jnp.int32),
        jnp.broadcast_to(view.extent, batch).astype(jnp.int32),
        jnp.broadcast_to(view.mask, (batch, count, view.mask.shape[2])),
        or_empty(sink_logits),
        or_empty(distance_bias),
        scale=np.float32(scale),
        is_float8=pool.dtype == jnp.float8_e4m3fn,
    )


def store(
    heads: Heads, pool: Pool, layer: Int[Array, ""], addresses: Int[Array, "B Q"]
) -> tuple[Float[Array, "B Q H D"], Pool]:
    batch, count, fused_heads, dim = heads.fused.shape
    if (heads.kv_heads, dim) != pool.data.shape[3::2] or 2 * heads.cos.shape[-1] > dim:
        raise ValueError(f"Heads of shape {heads.fused.shape} do not fit a pool of shape {pool.data.shape}")
    norms = heads.norms or (None, None)
    results = [
        jax.ShapeDtypeStruct((batch, count, fused_heads - 2 * heads.kv_heads, dim), heads.fused.dtype),
        jax.ShapeDtypeStruct(pool.data.shape, pool.dtype),
    ]
    queries, data = kernel("specjax_cache_write", results, {0: 1})(
        pool.data,
        heads.fused,
        *(jnp.broadcast_to(x, (batch, count, 1, x.shape[-1])).astype(jnp.float32) for x in (heads.cos, heads.sin)),
        *(or_empty(None if norm is None else jnp.broadcast_to(norm.weight, dim)) for norm in norms),
        jnp.asarray(layer, jnp.int32),
        jnp.broadcast_to(addresses, (batch, count)).astype(jnp.int32),
        **norm_attributes(norms[0], "query_"),
        **norm_attributes(norms[1], "key_"),
    )
    return queries, pool.replace(data=data)
