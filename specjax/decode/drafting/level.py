"""One level of a growing tree: the children that its nodes offer, and which of them are expanded next."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.drafting.shapes import DynamicTree, TreeShape
from specjax.decode.sampling.select import SHORT, best_of_groups, top_k
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.kernels.choice import Backend
from specjax.kernels.gather import take
from specjax.pytree import Struct


class Level(Struct):
    """The candidates at one depth. Number c is the child of rank `c % branching` of node `c // branching`."""

    tokens: Int[Array, "B C"]
    log_probs: Float[Array, "B C"]  # summed from the root
    keep: Float[Array, "B C"]
    logits: Float[Array, "B K V"] | None = None  # what they were drawn from, if they count as true draws


class Chosen(Struct):
    """The candidates to expand are the first `width`. The kernel leaves room for more, and takes its scores back so."""

    numbers: Int[Array, "B _"]
    log_probs: Float[Array, "B _"]


def offered(
    shape: TreeShape,
    level: Int[Array, ""] | int,
    noisy: Float[Array, "B K D"],
    log_probs: Float[Array, "B _"],
    vocabulary: Vocabulary,
    backend: Backend,
) -> tuple[Level, Chosen]:
    """From the nodes' finite logits, and their own summed log-probabilities."""
    batch, nodes, size = noisy.shape
    is_ranked = isinstance(shape, DynamicTree) and shape.top_k > 1
    if is_ranked and backend in ("mosaic", "mosaic-sm80") and size > SHORT and not vocabulary.is_split:
        return _by_kernel(shape.width, noisy, log_probs, vocabulary)

    own, tokens = vocabulary.drafts(noisy, shape.branching, exact=shape.draws_in_order)
    missing = [(0, 0), (0, shape.width - nodes), (0, 0)]
    summed = jnp.pad(log_probs[..., None] + own, missing, constant_values=-jnp.inf).reshape(batch, -1)
    keep, expand = shape.score(level, summed)
    _, numbers = top_k(expand, shape.width)
    return Level(jnp.pad(tokens, missing).reshape(batch, -1), summed, keep), Chosen(numbers, take(summed, numbers))


def _by_kernel(
    width: int, noisy: Float[Array, "B K D"], log_probs: Float[Array, "B _"], vocabulary: Vocabulary
) -> tuple[Level, Chosen]:
    from specjax.kernels.sm80.ranking import rank_level  # Pallas takes a second to import

    batch, nodes, _ = noisy.shape
    best, index = best_of_groups(noisy.astype(jnp.float32))
    summed, groups, scores, numbers = rank_level(best, log_probs.astype(jnp.float32), width=width)
    summed, groups = (each[:, :width, :width].reshape(batch, -1) for each in (summed, groups))
    parents = jnp.minimum(jnp.arange(width**2) // width, nodes - 1)
    tokens = vocabulary.tokens(take(index.reshape(batch, -1), parents * best.shape[-1] + groups))
    return Level(tokens, summed, summed), Chosen(numbers, scores)
