"""What precedes each node of a tree: the row's tokens, then the node's own ancestors, and never its siblings."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.tree import Path, Tree
from specjax.kernels.gather import take
from specjax.pytree import Struct


class History(Struct):
    """A node's history ends with the node itself."""

    tokens: Int[Array, "B T"]  # the row's, of which `committed` count
    committed: Int[Array, " B"]
    prompt_lengths: Int[Array, " B"]
    drafts: Int[Array, "B N D"]  # the tokens after the committed ones, newest first, then -1
    depths: Int[Array, "B N"]  # how many of those there are
    answer_from: Int[Array, " B"] | None = None  # the position at which a row's thoughts are over, if that is known
    logits: Float[Array, "B N V"] | None = None  # the model's own, that each node was chosen from; for stoppers

    @classmethod
    def at_root(cls, tokens: Int[Array, "B T"], lengths: Int[Array, " B"], prompt_lengths: Int[Array, " B"]) -> Self:
        return cls(tokens, lengths, prompt_lengths, jnp.full((len(tokens), 1, 1), -1), jnp.zeros_like(tokens[:, :1]))

    def through(self, tree: Tree) -> Self:
        lineage = tree.lineage()
        return self.replace(drafts=jnp.where(lineage != 0, take(tree.tokens, lineage), -1), depths=tree.depths())

    def along(self, path: Path) -> Self:
        """One node for each of the path's tokens."""
        step = jnp.arange(path.tokens.shape[1])
        back = step[:, None] - step
        drafts = jnp.where(back >= 0, path.tokens[:, jnp.maximum(back, 0)], -1)
        return self.replace(drafts=drafts, depths=jnp.broadcast_to(step + 1, path.tokens.shape))

    @property
    def lengths(self) -> Int[Array, "B N"]:
        return self.committed[:, None] + self.depths

    @property
    def generated(self) -> Int[Array, "B N"]:
        return self.lengths - self.prompt_lengths[:, None]

    @property
    def answered(self) -> Int[Array, "B N"]:
        """How many of the generated tokens are the answer's."""
        if self.answer_from is None:
            return self.generated
        return jnp.minimum(self.generated, self.lengths - self.answer_from[:, None])

    def at(self, positions: Int[Array, "#B #N K"]) -> Int[Array, "B N K"]:
        """The token at each position, or -1 if there is none."""
        back = self.lengths[..., None] - 1 - positions
        drafted = jnp.take_along_axis(self.drafts, back, axis=-1, mode="clip")
        committed = take(self.tokens, jnp.broadcast_to(positions, back.shape))
        tokens = jnp.where(back < self.depths[..., None], drafted, committed)
        return jnp.where((positions >= 0) & (back >= 0), tokens, -1)

    def last(self, count: int) -> Int[Array, "B N count"]:
        """Newest first."""
        return self.at(self.lengths[..., None] - 1 - jnp.arange(count))
