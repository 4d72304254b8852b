"""A record of each token that a run of rounds emits: how it came about, and its logprobs."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.decode.rows import Rows
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.tree import Path, Tree
from specjax.pytree import Struct, static

# The columns of `TokenLog.origins`. The last two describe the round's tree at its first token, and are -1 elsewhere.
WAS_DRAFTED, TREE_DRAFTS, TREE_HEIGHT = range(3)
_ORIGINS = 3


class TokenLog(Struct):
    """A token's entry is one row of words, so that a round writes the log with one kernel."""

    start: Int[Array, " B"]  # the position of the first entry
    entries: Int[Array, "B W _"]  # the origins, then any logprobs: the chosen token's, the top ids, and theirs
    top: int | None = static()  # None without logprobs

    @classmethod
    def open(cls, rows: Rows, width: int) -> Self:
        """Room for the next `width` tokens of each row."""
        scoring = rows.controls and rows.controls.scoring
        words = _ORIGINS + (1 + 2 * scoring.top if scoring else 0)
        return cls(
            rows.lengths, jnp.zeros((len(rows.lengths), width, words), jnp.int32), scoring.top if scoring else None
        )

    @property
    def origins(self) -> Int[Array, "B W 3"]:
        return self.entries[..., :_ORIGINS]

    @property
    def logprobs(self) -> Logprobs | None:
        if self.top is None:
            return None
        chosen, ids, top = jnp.split(self.entries[..., _ORIGINS:], [1, 1 + self.top], axis=-1)
        return Logprobs(chosen[..., 0].view(jnp.float32), ids, top.view(jnp.float32))

    def record(self, before: Rows, tree: Tree, path: Path, logprobs: Logprobs | None) -> Self:
        """Enter a round's whole path. What was not emitted lies past the row's length, where it means nothing."""
        step = jnp.arange(path.tokens.shape[1])
        of_tree = (jnp.where(step == 0, x[:, None], -1) for x in (tree.live - 1, tree.height()))
        parts = [jnp.stack([step < path.length[:, None] - 1, *of_tree], axis=-1)]
        if logprobs is not None:
            parts += [logprobs.chosen[..., None].view(jnp.int32), logprobs.top_ids, logprobs.top.view(jnp.int32)]
        index = jnp.arange(len(self.start))[:, None], (before.lengths - self.start)[:, None] + step
        entries = jnp.concatenate(parts, axis=-1, dtype=jnp.int32)
        return self.replace(entries=self.entries.at[index].set(entries, mode="drop", wrap_negative_indices=False))
