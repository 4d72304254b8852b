"""What each query may see: a prefix that all of a row's queries share, then trailing slots chosen bit by bit."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from specjax.pytree import Struct

WORD = 32
RECENT = 32  # of a query's latest positions, this many may lie at other slots: a tree is at most this deep


class Order(Struct):
    """Where each query stands in its text. Attention then sums by position, whatever slots a tree's keys have."""

    positions: Int[Array, "B Q"]  # the slot that plain decoding would have given it
    slots: Int[Array, "B Q depth"]  # entry k is the slot of the key k positions back. Earlier keys are in their places

    @classmethod
    def causal(cls, prefix: Int[Array, " B"], queries: int) -> Self:
        positions = prefix[:, None] + jnp.arange(queries)
        return cls(positions, jnp.zeros((*positions.shape, 0), positions.dtype))

    @classmethod
    def of_tree(cls, prefix: Int[Array, " B"], lineage: Int[Array, "B Q depth+1"]) -> Self:
        """`lineage` has each node, then its ancestors, filled up with the root, which is node 0."""
        positions = prefix[:, None] + jnp.sum(lineage != 0, axis=-1)
        nodes = lineage[..., :-1]
        in_place = positions[..., None] - jnp.arange(nodes.shape[-1])
        return cls(positions, jnp.where(nodes != 0, prefix[:, None, None] + nodes, in_place))

    @property
    def depth(self) -> int:
        return self.slots.shape[-1]

    def slots_of(self, positions: Int[Array, "B Q S"]) -> Int[Array, "B Q S"]:
        """Where each query finds its keys for these positions."""
        if not self.depth:
            return positions
        back = self.positions[..., None] - positions
        moved = jnp.take_along_axis(self.slots, jnp.clip(back, 0, self.depth - 1), axis=-1, mode="promise_in_bounds")
        return jnp.where((back >= 0) & (back < self.depth), moved, positions)


class View(Struct):
    """A query sees the slots below its row's `prefix`, and slot `prefix + t` if `t < extent` and its bit t is set.

    Slots from `prefix + extent` on may hold anything, NaN included, and so may those of the spare page.
    A query that sees nothing gets zeros.
    """

    table: Int[Array, "B P"]
    prefix: Int[Array, " B"]
    extent: Int[Array, " B"]
    mask: UInt32[Array, "B Q W"]  # bit t is bit `t % 32` of word `t // 32`
    order: Order | None = None  # a target's views have one
    ahead: Int[Array, "B Q"] | None = None  # of the slots that a query sees, this many come after its own


def pack(visible: Bool[Array, "... T"]) -> UInt32[Array, "... W"]:
    padded = jnp.pad(visible, [(0, 0)] * (visible.ndim - 1) + [(0, -visible.shape[-1] % WORD)])
    bits = padded.reshape(*visible.shape[:-1], -1, WORD).astype(jnp.uint32) << jnp.arange(WORD, dtype=jnp.uint32)
    return bits.sum(axis=-1, dtype=jnp.uint32)


def unpack(mask: UInt32[Array, "... W"], width: int) -> Bool[Array, "... T"]:
    bits = (mask[..., None] >> jnp.arange(WORD, dtype=jnp.uint32)) & 1
    return bits.reshape(*mask.shape[:-1], -1)[..., :width] == 1


def causal(batch: int, queries: int) -> UInt32[Array, "B Q W"]:
    mask = pack(jnp.tri(queries, dtype=bool))
    return jnp.broadcast_to(mask, (batch, *mask.shape))


def distances(view: View, slots: Int[Array, " S"]) -> Int[Array, "B Q S"]:
    """How far back each slot that a query sees is. A node sees just its ancestors, so that is what it sees after it."""
    seen = unpack(view.mask, view.mask.shape[-1] * WORD)
    counts = jnp.cumsum(seen, axis=-1)
    trailing = slots - view.prefix[:, None, None]
    index = jnp.broadcast_to(jnp.clip(trailing, 0, seen.shape[-1] - 1), (*seen.shape[:2], len(slots)))
    up_to = jnp.where(trailing < 0, trailing + 1, jnp.take_along_axis(counts, index, axis=-1, mode="promise_in_bounds"))
    return counts[..., -1:] - up_to


def visible(view: View, slots: Int[Array, " S"] | Int[Array, "B Q S"]) -> Bool[Array, "B Q S"]:
    """The meaning of a view, spelled out for the given slots."""
    trailing = slots - view.prefix[:, None, None]
    index = jnp.clip(trailing, 0, view.mask.shape[-1] * WORD - 1)
    words = jnp.take_along_axis(view.mask, index // WORD, axis=-1, mode="promise_in_bounds")
    chosen = (words >> (index % WORD).astype(jnp.uint32)) & 1 == 1
    return (slots >= 0) & ((trailing < 0) | (chosen & (trailing < view.extent[:, None, None])))
