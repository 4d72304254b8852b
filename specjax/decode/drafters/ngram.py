"""Prompt lookup: if the last few tokens occurred before, propose what followed them then."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.drafting.drafter import Context, Drafter, Memory
from specjax.decode.drafting.shapes import MAX_DEPTH, check_range
from specjax.decode.rows import Rows
from specjax.decode.tree import Tree, take
from specjax.pytree import static

LONGEST_MATCH = 32


class NGram(Drafter):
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


def match_lengths(rows: Rows, longest: int) -> Int[Array, "B T"]:
    """How many of the tokens before each place equal the row's last ones, up to `longest`."""
    width, last = rows.tokens.shape[1], rows.window(rows.lengths - longest, longest)
    padded = jnp.pad(rows.tokens, [(0, 0), (longest, 0)], constant_values=-1)
    matching, matched = jnp.arange(width) < rows.lengths[:, None], jnp.zeros_like(rows.tokens)
    for index in reversed(range(longest)):
        matching &= padded[:, index : index + width] == last[:, index, None]
        matched += matching
    return matched


def chance_of_lasting(matched: Float[Array, "..."], length: int) -> Float[Array, "... length"]:
    """For one more token, for two, and so on. A match of m tokens is taken to go on with probability m / (m + 3)."""

    def rising(x: Float[Array, "..."]) -> Float[Array, "..."]:
        return x * (x + 1) * (x + 2)

    return rising(matched)[..., None] / rising(matched[..., None] + jnp.arange(1, length + 1))


def continuations(rows: Rows, sources: Int[Array, "B K"], length: int) -> Int[Array, "B K length"]:
    """The tokens from each place on. Running into the end of the row means a repeating pattern, so they wrap around."""
    period = jnp.maximum(rows.lengths[:, None] - sources, 1)
    return take(rows.tokens, sources[..., None] + jnp.arange(length) % period[..., None])
