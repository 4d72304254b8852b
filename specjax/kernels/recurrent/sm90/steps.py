"""One token's step on a tile of the state. Every kernel takes it from here, and so gives it the same bits.

The output comes from the state before the token, as `decay * (query @ state) + (query @ key) * update`. So the two
products with the state need not wait for each other, and a tree's leaves change no state.
"""

from typing import Any, NamedTuple

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.kernels.recurrent.sm90 import tile
from specjax.kernels.recurrent.sm90.lines import settled
from specjax.kernels.recurrent.sm90.tile import Key, Tile, Value
from specjax.kernels.sm90 import Ref


class Steps(NamedTuple):
    """References to a block's share of some tokens."""

    vectors: Ref  # [tokens, 2, K]: a query and a key
    values: Ref  # [tokens, columns]
    decays: Ref  # [tokens, some heads]
    strengths: Ref
    overlaps: Ref  # [tokens, some key heads]: the query times the key

    @classmethod
    def scratch(cls, tokens: tuple[int, ...], key_dim: int, columns: int, heads: int) -> "Steps":
        shapes = (2, key_dim), (columns,), (heads,), (heads,), (heads,)
        return cls(*(plgpu.SMEM((*tokens, *shape), jnp.float32) for shape in shapes))

    def at(self, index: Any) -> "Steps":
        return Steps(*(ref.at[index] for ref in self))


class Head(NamedTuple):
    """How one head takes `Steps`."""

    place: Array  # among their heads
    key_place: Array | int
    is_delta: bool
    skip: Float[Array, ""] | None

    def results(self, state: Tile, steps: Steps, token: Array | int) -> tuple[Value, Value]:
        """The output and the update of a token that follows `state`."""
        decay = steps.decays[token, self.place]
        value = missing = tile.load_value(steps.values.at[token])
        if self.is_delta:
            missing -= settled(decay * tile.read(state, tile.load_key(steps.vectors.at[token, 1])))
        update = steps.strengths[token, self.place] * missing
        output = settled(decay * tile.read(state, tile.load_key(steps.vectors.at[token, 0])))
        output += settled(steps.overlaps[token, self.key_place] * update)
        return output if self.skip is None else output + settled(self.skip * value), update

    def after(self, state: Tile, steps: Steps, token: Array | int, update: Value) -> Tile:
        return advanced(state, steps.decays[token, self.place], tile.load_key(steps.vectors.at[token, 1]), update)


def advanced(state: Tile, decay: Float[Array, ""], key: Key, update: Value) -> Tile:
    return tile.add_outer(state * decay, key, update)
