"""The few tokens at each depth among which a head that scores by the parent chooses."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.model.parallel.mesh import EVERY_AXIS

BUCKETS = 1024  # as many as `top_k` ranks in one kernel


def best_of_buckets(
    logits: Float[Array, "B depth D"], vocabulary: Vocabulary, count: int, *, is_split: bool
) -> tuple[Float[Array, "B depth count"], Int[Array, "B depth count"]]:
    """The best logit among the columns that are equal modulo `count`, and its column, for each remainder.

    That is one pass, where the true `count` best would take a sort. The logit of rank r is missed about r times in
    `count`, and a tokenizer's first ids, which are its commonest, never displace each other.

    If the logits are one device's share, the result is still that for the whole vocabulary.
    """
    padded = jnp.pad(logits, [(0, 0), (0, 0), (0, -logits.shape[-1] % count)], constant_values=-jnp.inf)
    rows = padded.reshape(*logits.shape[:2], -1, count)
    best = rows.max(axis=2)
    columns = rows.argmax(axis=2) * count + jnp.arange(count)
    if not is_split:
        return best, columns

    assert vocabulary.token_ids is not None
    first = vocabulary.token_ids[0]
    own = (jnp.arange(count) - first) % count
    best, columns = lax.all_gather((best[..., own], columns[..., own] + first), EVERY_AXIS)
    winner = best.argmax(axis=0, keepdims=True)
    return best.max(axis=0), jnp.take_along_axis(columns, winner, axis=0, mode="promise_in_bounds")[0]
