"""Prompt lookup: if the last few tokens occurred before, propose what followed them then."""

from typing import Self

import jax.numpy as jnp

from specjax.decode.drafting.drafter import Context, Memory
from specjax.decode.drafting.matching import LONGEST_MATCH, Lookup, chance_of_lasting, continuations, match_lengths
from specjax.decode.drafting.shapes import MAX_DEPTH, check_range
from specjax.decode.tree import Tree
from specjax.kernels.gather import take
from specjax.pytree import static


class NGram(Lookup):
    """The longest match of `min_match` to `max_match` tokens wins, and among equals the latest."""

    length: int = static(default=5)
    min_match: int = static(default=2)
    max_match: int = static(default=4)

    def __post_init__(self) -> None:
        check_range("depth", self.length, 1, MAX_DEPTH)
        check_range("max_match", self.max_match, 1, LONGEST_MATCH)
        check_range("min_match", self.min_match, 1, self.max_match)

    @property
    def size(self) -> int:
        return self.length + 1

    @property
    def depth(self) -> int:
        return self.length

    def smaller(self) -> Self | None:
        return self.replace(length=self.length // 2) if self.length > 1 else None

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        matched, width = match_lengths(context.rows, self.max_match), context.rows.tokens.shape[1]
        source = jnp.argmax(matched * width + jnp.arange(width), axis=1)
        drafts = continuations(context.rows, source[:, None], self.length)[:, 0]
        count = jnp.where(take(matched, source) >= self.min_match, self.length, 0)
        chances = chance_of_lasting(take(matched, source).astype(jnp.float32), self.length)
        return Tree.chain(context.rows.newest, drafts, count).with_chances(chances), memory
