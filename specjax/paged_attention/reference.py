"""Attention as the textbook has it, in float32 over whole rows. Every back end is tested against this."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.paged_attention.heads import score_scale
from specjax.paged_attention.masks import View, visible
from specjax.paged_attention.pool import Pool, QuantizedPool


def attend(
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    scale: float | None = None,
    sink_logits: Float[Array, " H"] | None = None,
) -> Float[Array, "B Q H D"]:
    batch, count, _, dim = queries.shape
    kv_heads = pool.data.shape[3]
    slots = jnp.arange(view.table.shape[1] * pool.page_size)
    entries = pool.data[layer, view.table].view(pool.dtype).astype(jnp.float32)
    if isinstance(pool, QuantizedPool):
        # The cache gives attention entries of the model's type, however it stores them.
        bits = jnp.finfo(queries.dtype)
        entries = lax.reduce_precision(entries * pool.scales[layer, view.table, ..., None], bits.nexp, bits.nmant)
    entries = entries.transpose(2, 0, 3, 1, 4, 5).reshape(2, batch, kv_heads, len(slots), dim)
    written = slots < (view.prefix + view.extent)[:, None]
    keys, values = jnp.where(written[:, None, :, None], entries, 0)

    grouped = queries.astype(jnp.float32).reshape(batch, count, kv_heads, -1, dim)
    scores = jnp.einsum("bqhgd,bhsd->bqhgs", grouped, keys, precision="highest") * score_scale(scale, dim)
    seen = visible(view, slots)[:, :, None, None]
    weights = jax.nn.softmax(scores, where=seen)
    if sink_logits is not None:
        total = jax.nn.logsumexp(scores, axis=-1, where=seen, keepdims=True)
        weights *= jax.nn.sigmoid(total - sink_logits.reshape(kv_heads, -1, 1))
    return jnp.einsum("bqhgs,bhsd->bqhgd", weights, values, precision="highest").reshape(queries.shape)
