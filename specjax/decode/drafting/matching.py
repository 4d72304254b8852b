"""Finding a row's last tokens elsewhere among its tokens."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.drafting.drafter import Drafter
from specjax.decode.rows import Rows
from specjax.kernels.gather import take

LONGEST_MATCH = 32


class Lookup(Drafter):
    """It proposes what followed earlier matches, so the host can tell from the text alone how well it would do."""

    if TYPE_CHECKING:  # each lookup declares these fields, in its own order
        min_match: int = 1
        max_match: int = 1


def match_lengths(rows: Rows, longest: int, places: Bool[Array, "B T"] | None = None) -> Int[Array, "B T"]:
    """How many of the tokens before each place equal the row's last ones, up to `longest`.

    Only `places` count, which by default are those of the prompt and the output.
    """
    width = rows.tokens.shape[1]
    last = rows.window(rows.lengths - longest, longest)
    padded = jnp.pad(rows.tokens, [(0, 0), (longest, 0)], constant_values=-1)
    matching = jnp.arange(width) < rows.lengths[:, None] if places is None else places
    matched = jnp.zeros_like(rows.tokens)
    for index in reversed(range(longest)):
        matching &= padded[:, index : index + width] == last[:, index, None]
        matched += matching
    return matched


def own_and_recalled(rows: Rows) -> Bool[Array, "B T"]:
    """The places of the prompt and the output, and of the earlier replies that the output has not overwritten."""
    places = jnp.arange(rows.tokens.shape[1])
    own = places < rows.lengths[:, None]
    if rows.recalled_from is None or rows.predicted_from is None:
        return own
    start = jnp.maximum(rows.recalled_from, rows.lengths)
    return own | ((places > start[:, None]) & (places < rows.predicted_from[:, None]))


def chance_of_lasting(matched: Float[Array, "..."], length: int) -> Float[Array, "... length"]:
    """For one more token, for two, and so on. A match of m tokens is taken to go on with probability m / (m + 3)."""

    def rising(x: Float[Array, "..."]) -> Float[Array, "..."]:
        return x * (x + 1) * (x + 2)

    return rising(matched)[..., None] / rising(matched[..., None] + jnp.arange(1, length + 1))


def continuations(rows: Rows, sources: Int[Array, "B K"], length: int) -> Int[Array, "B K length"]:
    """The tokens from each place on. Running into the end of the row means a repeating pattern, so they wrap around."""
    period = jnp.where(sources < rows.lengths[:, None], rows.lengths[:, None] - sources, length)
    return take(rows.tokens, sources[..., None] + jnp.arange(length) % period[..., None])
