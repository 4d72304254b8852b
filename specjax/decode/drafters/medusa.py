"""Medusa: one small head for each depth, all reading the target's last state."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.drafting.parallel import tree_from_depths
from specjax.decode.drafting.shapes import ShapedDrafter, StaticTree, TreeShape
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree
from specjax.errors import DrafterError
from specjax.kernels.gather import take
from specjax.model.draft.medusa import MedusaHeads
from specjax.model.target import FINAL_STATE, Target

# The published tree of 63 drafts, `mc_sim_7b_63`, as the number of children that each path has.
_CHILDREN: dict[tuple[int, ...], int] = {
    (): 10,
    **{(rank,): count for rank, count in enumerate([10, 7, 3, 2, 1, 1, 1, 1, 1, 1])},
    **{(0, rank): count for rank, count in enumerate([10, 3, 2, 1, 1, 1, 1, 1])},
    (1, 0): 2,
    (2, 0): 1,
    (0, 0, 0): 2,
}
MEDUSA_CHOICES = tuple((*path, rank) for path, count in _CHILDREN.items() for rank in range(count))


class Medusa(ShapedDrafter):
    """It remembers the state from which the target chose the newest token, and nothing else."""

    heads: MedusaHeads

    def __post_init__(self) -> None:
        if self.depth > (count := self.heads.config.num_heads):
            raise DrafterError(f"A tree of depth {self.depth} needs as many Medusa heads, and there are {count}")

    @classmethod
    def create(cls, heads: MedusaHeads, shape: TreeShape | None = None) -> Self:
        """By default the heads' own tree, or else the published one, cut to the heads there are."""
        choices = heads.config.choices or [path for path in MEDUSA_CHOICES if len(path) <= heads.config.num_heads]
        return cls(shape or StaticTree(choices), heads)

    @property
    def taps(self) -> tuple[int, ...]:
        return (FINAL_STATE,)

    def create_memory(self, target: Target, batch: int) -> Float[Array, "B H"]:
        self.heads.check_fits(target.config)
        return jnp.zeros((batch, target.config.hidden_size), target.dtype)

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        return Memory(jnp.where(chunk.count[:, None] > 0, take(chunk.states[:, :, 0], chunk.count - 1), memory.rows))

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        own = self.heads.config.output != "target"
        target, vocabulary = Vocabulary.of_head(context.target, self.heads.token_ids, own=own)
        logits = self.heads(memory.rows, target, self.depth, context.backend)
        return tree_from_depths(self.shape, context, logits, vocabulary), memory
