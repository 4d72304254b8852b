"""What each query may see: a prefix that all of a row's queries share, then trailing slots chosen bit by bit."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from specjax.pytree import Struct

WORD = 32


class View(Struct):
    """A query sees the slots below its row's `prefix`, and slot `prefix + t` if `t < extent` and its bit t is set.

    Slots from `prefix + extent` on may hold anything, NaN included. A query that sees nothing gets zeros.
    """

    table: Int[Array, "B P"]
    prefix: Int[Array, " B"]
    extent: Int[Array, " B"]
    mask: UInt32[Array, "B Q W"]  # bit t is bit `t % 32` of word `t // 32`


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


def visible(view: View, slots: Int[Array, " S"]) -> Bool[Array, "B Q S"]:
    """The meaning of a view, spelled out for the given slots."""
    trailing = slots - view.prefix[:, None]
    index = jnp.clip(trailing, 0, view.mask.shape[-1] * WORD - 1)[:, None]
    words = jnp.take_along_axis(view.mask, index // WORD, axis=-1, mode="promise_in_bounds")
    chosen = (words >> (index % WORD).astype(jnp.uint32)) & 1 == 1
    return (trailing < 0)[:, None] | (chosen & (trailing < view.extent[:, None])[:, None])
