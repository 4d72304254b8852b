"""A tree of candidate tokens, and a path through it. Plain decoding is the tree of one node."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.kernels.gather import take
from specjax.paged_attention.masks import RECENT, pack
from specjax.pytree import Struct, static

MAX_TREE_SIZE = 256
MAX_DEPTH = RECENT


class Tree(Struct):
    """Node 0 is the row's newest token and its own parent. Parents come before their children."""

    tokens: Int[Array, "B N"]
    parents: Int[Array, "B N"]
    live: Int[Array, " B"]  # nodes from this index on are padding
    max_depth: int = static()
    is_chain: bool = static(default=False)
    # Rejection sampling needs this, and nothing else reads it. Set it only if the shape was fixed beforehand, and each
    # node's children are, in order, the best of these logits under `Context.noisy`. They precede the temperature.
    drawn_from: Float[Array, "B N V"] | None = None
    # The drafter's guess at each node's chance of being accepted, if it has one. No child's is above its parent's.
    chances: Float[Array, "B N"] | None = None

    @classmethod
    def chain(cls, root: Int[Array, " B"], drafts: Int[Array, "B D"], count: Int[Array, " B"] | None = None) -> Self:
        """The root followed by the first `count` drafts, or by all of them."""
        batch, depth = drafts.shape
        parents = jnp.broadcast_to(jnp.maximum(jnp.arange(depth + 1) - 1, 0), (batch, depth + 1))
        live = jnp.full(batch, depth + 1) if count is None else count + 1
        return cls(jnp.concatenate([root[:, None], drafts], axis=1), parents, live, depth, is_chain=True)

    def with_chances(self, drafts: Float[Array, "B N-1"]) -> Self:
        """Those of every node but the root, which is certain."""
        return self.replace(chances=jnp.pad(drafts, [(0, 0), (1, 0)], constant_values=1))

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    def rooted_at(self, root: Int[Array, " B"]) -> Self:
        """Force what the round relies on, so that a faulty drafter can cost speed but never change the text."""
        previous = jnp.maximum(jnp.arange(self.size) - 1, 0)
        parents = jnp.clip(self.parents, previous if self.is_chain else 0, previous)
        tokens = self.tokens.at[:, 0].set(root)
        return self.replace(tokens=tokens, parents=parents, live=jnp.clip(self.live, 1, self.size))

    def only(self, kept: Bool[Array, "B N"]) -> Self:
        """These nodes in their order, and padding after them. The parent of each must be among them."""
        index = jnp.arange(self.size)
        places = jnp.sum(kept[:, None] & (index < index[:, None]), axis=-1)
        sources = jnp.argmax(kept[:, None] & (places[:, None] == index[:, None]), axis=-1)
        return self.replace(
            tokens=take(self.tokens, sources),
            parents=self.parents if self.is_chain else take(places, take(self.parents, sources)),
            live=kept.sum(axis=1),
            drawn_from=None,
            chances=None if self.chances is None else take(self.chances, sources),
        )

    def lineage(self) -> Int[Array, "B N max_depth+1"]:
        """Each node, its parent, its grandparent and so on. The root repeats to fill the rest."""
        steps = [jnp.broadcast_to(jnp.arange(self.size), self.tokens.shape)]
        for _ in range(self.max_depth):
            steps.append(take(self.parents, steps[-1]))
        return jnp.stack(steps, axis=-1)

    def depths(self) -> Int[Array, "B N"]:
        return jnp.sum(self.lineage() != 0, axis=-1)

    def height(self) -> Int[Array, " B"]:
        """The depth of the deepest live node."""
        return jnp.max(jnp.where(jnp.arange(self.size) < self.live[:, None], self.depths(), 0), axis=1)

    def mask(self) -> UInt32[Array, "B N W"]:
        """Bit j of node i says whether j is i or one of its ancestors."""
        return pack(jnp.any(self.lineage()[..., None] == jnp.arange(self.size), axis=-2))

    def deepest_path(
        self, agreed: Bool[Array, "B N"], follows: Int[Array, "B N"], merit: Float[Array, "B N"] | None = None
    ) -> "Path":
        """Walk from the root through live nodes that are `agreed`, as deep as they go, and end on `follows` there.

        Of paths that are equally deep, the one with the most `merit` wins, or else the first.
        """
        lineage, depths, index = self.lineage(), self.depths(), jnp.arange(self.size)
        passable = (index == 0) | (agreed & (index < self.live[:, None]))
        reached = take(passable, lineage).all(axis=-1) & (depths <= self.max_depth)
        score = jnp.where(reached, depths, -1)
        if merit is not None:
            summed = jnp.sum(take(merit, lineage), axis=-1, where=lineage != 0)
            score = jnp.where(score == score.max(axis=1, keepdims=True), summed, -jnp.inf)
        last = jnp.argmax(score, axis=1)

        steps_to_last = take(depths, last)[:, None] - jnp.arange(self.max_depth + 1)
        nodes = take(take(lineage, last), steps_to_last)
        children = take(take(lineage, last), steps_to_last - 1)
        tokens = jnp.where(steps_to_last > 0, take(self.tokens, children), take(follows, last)[:, None])
        return Path(nodes, tokens, take(depths, last) + 1)


class Path(Struct):
    """The first `length` entries count. `tokens[d]` comes after node `nodes[d]`, and `nodes[0]` is the root."""

    nodes: Int[Array, "B max_depth+1"]
    tokens: Int[Array, "B max_depth+1"]
    length: Int[Array, " B"]
