"""Suffix lookup: a trie of what followed the best earlier occurrences of the row's last tokens."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.drafting.drafter import Context, Memory
from specjax.decode.drafting.matching import (
    LONGEST_MATCH,
    Lookup,
    chance_of_lasting,
    continuations,
    match_lengths,
    own_and_recalled,
)
from specjax.decode.drafting.shapes import MAX_BRANCHING, check_range
from specjax.decode.sampling.select import top_k
from specjax.decode.tree import MAX_DEPTH, MAX_TREE_SIZE, Tree
from specjax.errors import DrafterError
from specjax.kernels.gather import take
from specjax.pytree import static

_WEIGHT_PER_TOKEN = 4.0  # a match that is one token longer counts as this many


class Suffix(Lookup):
    """Follows the `matches` longest matches, among equals the latest, and keeps the likeliest `nodes`, best first.

    A match of m tokens is taken to go on for one more with probability m / (m + 3), so weak matches give short drafts.
    A node's probability is the sum of that over the matches that lead to it, each weighted by its length.
    """

    length: int = static(default=16)
    nodes: int = static(default=32)  # the root included
    matches: int = static(default=8)
    min_match: int = static(default=1)
    max_match: int = static(default=16)
    min_probability: float = static(default=0.02)

    def __post_init__(self) -> None:
        check_range("depth", self.length, 1, MAX_DEPTH)
        check_range("The number of matches", self.matches, 1, MAX_BRANCHING)
        name = f"At depth {self.length} with {self.matches} matches, the tree size"
        check_range(name, self.nodes, self.length + 1, min(1 + self.matches * self.length, MAX_TREE_SIZE))
        check_range("max_match", self.max_match, 1, LONGEST_MATCH)
        check_range("min_match", self.min_match, 1, self.max_match)
        if not (isinstance(self.min_probability, int | float) and 0 <= self.min_probability < 1):
            raise DrafterError(f"min_probability must be at least 0 and below 1, not {self.min_probability!r}")

    @property
    def size(self) -> int:
        return self.nodes

    @property
    def depth(self) -> int:
        return self.length

    def smaller(self) -> Self | None:
        length = self.length // 2
        return self.replace(length=length, nodes=max(self.nodes // 3, length + 1)) if length else None

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        rows = context.rows
        matched = match_lengths(rows, self.max_match, own_and_recalled(rows))
        width = rows.tokens.shape[1]
        recency = (jnp.arange(width) - rows.lengths[:, None]) % width  # earlier replies lie after the row's own tokens
        ranks = (matched * width + recency).astype(jnp.float32)
        _, sources = top_k(ranks, min(self.matches, width))
        sources = jnp.pad(sources, [(0, 0), (0, self.matches - sources.shape[1])])  # nothing precedes place 0
        drafts = continuations(rows, sources, self.length)

        # Candidate (k, d) is token d of match k. It is the same node as (j, d) if the two agree that far.
        steps = jnp.arange(self.length)
        agreed = jnp.where(drafts[:, :, None] == drafts[:, None], self.length, steps).min(axis=-1)
        same = steps < agreed[..., None]
        first = same.argmax(axis=2)
        likely = self._probabilities(take(matched, sources), same)
        wanted = (first == jnp.arange(self.matches)[:, None]) & (likely > self.min_probability)

        # A child is less likely than its parent, so parents are kept too, and come first.
        scores, kept = top_k(jnp.where(wanted, likely, -jnp.inf).reshape(len(drafts), -1), self.nodes - 1)
        above = take((first * self.length + steps).reshape(len(drafts), -1), kept - 1)
        is_parent = (kept % self.length > 0)[..., None] & (above[..., None] == kept[:, None])
        tree = Tree(
            tokens=jnp.concatenate([rows.newest[:, None], take(drafts.reshape(len(drafts), -1), kept)], axis=1),
            parents=jnp.pad(jnp.sum(is_parent * jnp.arange(1, self.nodes), axis=-1), [(0, 0), (1, 0)]),
            live=1 + jnp.sum(scores > -jnp.inf, axis=1),
            max_depth=self.length,
        )
        return tree.with_chances(jnp.maximum(scores, 0)), memory

    def _probabilities(self, matched: Int[Array, "B K"], same: Bool[Array, "B K K D"]) -> Float[Array, "B K D"]:
        m = jnp.where(matched >= self.min_match, matched, 0).astype(jnp.float32)
        weights = jax.nn.softmax(m * jnp.log(_WEIGHT_PER_TOKEN), where=m > 0)
        lasts = chance_of_lasting(m, self.length)
        return jnp.sum(jnp.where(same, (weights[..., None] * lasts)[:, None], 0), axis=2)
