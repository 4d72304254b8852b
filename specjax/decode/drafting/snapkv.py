"""SnapKV (Li et al., 2024): keep the tokens that the end of the prompt attends to, in each layer and key head."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.decode.drafting.budget_cache import BudgetCache
from specjax.kernels.choice import Backend
from specjax.model.parallel.sharding import devices_per_layer
from specjax.model.target import Target
from specjax.paged_attention.attention import ReadOnlyCache
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.masks import View, causal
from specjax.paged_attention.pool import Pool

OBSERVED = 32
_POOLING = 5


class _Observer(ReadOnlyCache):
    """It collects each layer's queries."""

    queries: Float[Array, "layers Q H D"]

    def attend(self, layer: Int[Array, ""] | int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        queries = heads.rotated()[0]
        if heads.scale is not None:  # votes are counted at the usual one
            queries *= heads.scale * math.sqrt(queries.shape[-1])
        return super().attend(layer, heads)[0], self.replace(queries=self.queries.at[layer].set(queries[0]))


def compress(
    cache: BudgetCache,
    model: Target,
    pool: Pool,
    table: Int[Array, "1 P"],
    observed: Int[Array, "1 OBSERVED"],
    length: Int[Array, ""],
    backend: Backend,
) -> BudgetCache:
    """Refill one row's cache from the `length` tokens in `pool`, more than its budget, which end with `observed`.

    The best tokens become the sinks. The others enter the ring as if they preceded the observed ones, the worst
    first, so that new text evicts them in that order.
    """
    start, chosen = length - OBSERVED, cache.budget - OBSERVED
    recent = start + jnp.arange(OBSERVED)
    view = View(table, start[None], jnp.full(1, OBSERVED), causal(1, OBSERVED))
    heads = model.config.num_heads // devices_per_layer(model)
    queries = jnp.zeros((len(pool.data), OBSERVED, heads, pool.data.shape[-1]), model.dtype)
    _, _, observer = model(observed, recent[None], _Observer(pool, view, backend, queries))

    slots = jnp.arange(table.shape[1] * pool.page_size)[None]
    addresses, layer_size = pool.locate(table, slots, slots < length), pool.data.shape[1] * pool.page_size
    # Seen as one long layer, the pool is read a layer at a time without a slice of it being copied.
    folded = jax.tree.map(lambda array: array.reshape(1, -1, *array.shape[2:]), pool)

    def select(layer: tuple[Int[Array, ""], Float[Array, "Q H D"]]) -> Float[Array, "budget 2 Hkv D"]:
        index, queries = layer
        entries = folded.read(addresses + index * layer_size)[0, 0].astype(queries.dtype)
        _, best = lax.top_k(_votes(queries, entries[:, 0], start), chosen)
        kept = jnp.concatenate([best.T, jnp.broadcast_to(recent[:, None], (OBSERVED, len(best)))])
        return jnp.take_along_axis(entries, kept[:, None, :, None], axis=0, mode="promise_in_bounds")

    entries = lax.map(select, (jnp.arange(len(pool.data)), observer.queries))
    positions = jnp.concatenate([jnp.arange(cache.sinks), start - 1 - jnp.arange(chosen - cache.sinks), recent])
    return cache.write(cache.slots(positions)[None], jnp.ones((1, cache.budget), bool), entries[:, None])


def _votes(
    queries: Float[Array, "Q H D"], keys: Float[Array, "T Hkv D"], start: Int[Array, ""]
) -> Float[Array, "Hkv T"]:
    """The attention that each key before `start` gets from the queries that follow, pooled with its neighbours'."""
    (count, _, dim), (size, kv_heads, _) = queries.shape, keys.shape
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    grouped, slot = queries.reshape(count, kv_heads, -1, dim), jnp.arange(size)
    scores = jnp.einsum("qhgd,thd->hgqt", grouped, keys, precision=precision, preferred_element_type=jnp.float32)
    seen = slot <= start + jnp.arange(count)[:, None]
    weights = jax.nn.softmax(jnp.where(seen, scores / math.sqrt(dim), -jnp.inf)).sum(axis=(1, 2))
    pooled = lax.reduce_window(jnp.where(slot < start, weights, 0), 0.0, lax.add, (1, _POOLING), (1, 1), "SAME")
    return jnp.where(slot < start, pooled, -jnp.inf)
