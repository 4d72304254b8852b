"""Prompt lookup: if the last few tokens occurred before, propose what followed them then."""

from typing import Self

import jax.numpy as jnp

from specjax.decode.drafter import Context, Drafter, Memory
from specjax.decode.shapes import MAX_DEPTH, check_range
from specjax.decode.tree import Tree, take
from specjax.pytree import static

_LONGEST_MATCH = 32


class NGram(Drafter):
    """The longest match of `min_match` to `max_match` tokens wins, and among equals the latest."""

    length: int = static(default=5)
    min_match: int = static(default=2)
    max_match: int = static(default=4)

    def __post_init__(self) -> None:
        check_range("depth", self.length, 1, MAX_DEPTH)
        check_range("max_match", self.max_match, 1, _LONGEST_MATCH)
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
        tokens, lengths = context.rows.tokens, context.rows.lengths[:, None]
        place = jnp.arange(tokens.shape[1])

        # How many of the tokens before each place equal the row's last ones.
        matching, matched = place < lengths, jnp.zeros_like(tokens)
        for back in range(1, self.max_match + 1):
            matching &= (place >= back) & (jnp.roll(tokens, back, axis=1) == take(tokens, lengths - back))
            matched += matching

        source = jnp.argmax(matched * len(place) + place, axis=1, keepdims=True)
        # A continuation that runs into the end of the row is a repeating pattern, so it wraps around.
        drafts = take(tokens, source + jnp.arange(self.length) % jnp.maximum(lengths - source, 1))
        count = jnp.where(take(matched, source[:, 0]) >= self.min_match, self.length, 0)
        return Tree.chain(context.rows.newest, drafts, count), memory
