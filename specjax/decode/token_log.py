"""A record of each token that a run of rounds emits: how it came about, and its logprobs."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.decode.rows import Rows
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.tree import Path, Tree
from specjax.pytree import Struct

# The columns of `TokenLog.origins`. The last two describe the round's tree at its first token, and are -1 elsewhere.
WAS_DRAFTED, TREE_DRAFTS, TREE_HEIGHT = range(3)


class TokenLog(Struct):
    start: Int[Array, " B"]  # the position of the first entry
    origins: Int[Array, "B W 3"]
    logprobs: Logprobs | None

    @classmethod
    def open(cls, rows: Rows, width: int) -> Self:
        """Room for the next `width` tokens of each row."""
        batch, scoring = len(rows.lengths), rows.controls and rows.controls.scoring
        logprobs = Logprobs.zeros(batch, width, scoring.top) if scoring else None
        return cls(rows.lengths, jnp.zeros((batch, width, 3), jnp.int16), logprobs)

    def record(self, before: Rows, tree: Tree, path: Path, logprobs: Logprobs | None) -> Self:
        """Enter a round's whole path. What was not emitted lies past the row's length, where it means nothing."""
        step = jnp.arange(path.tokens.shape[1])
        of_tree = (jnp.where(step == 0, x[:, None], -1) for x in (tree.live - 1, tree.height()))
        origins = jnp.stack([step < path.length[:, None] - 1, *of_tree], axis=-1).astype(jnp.int16)
        index = jnp.arange(len(self.start))[:, None], (before.lengths - self.start)[:, None] + step
        origins, logprobs = jax.tree.map(
            lambda old, new: old.at[index].set(new, mode="drop"), (self.origins, self.logprobs), (origins, logprobs)
        )
        return self.replace(origins=origins, logprobs=logprobs)
