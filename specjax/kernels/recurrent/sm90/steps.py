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
from specjax.kernels.recurrent.sm90.tile import Key, Sums, Tile, Value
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


class Step(NamedTuple):
    """One token's, in registers."""

    query: Key
    key: Key
    value: Value
    decay: Float[Array, ""]
    strength: Float[Array, ""]
    overlap: Float[Array, ""]


class Head(NamedTuple):
    """How one head takes `Steps`."""

    place: Array  # among their heads
    key_place: Array | int
    is_delta: bool
    skip: Float[Array, ""] | None

    def load(self, steps: Steps, token: Array | int) -> Step:
        return Step(
            query=tile.load_key(steps.vectors.at[token, 0]),
            key=tile.load_key(steps.vectors.at[token, 1]),
            value=tile.load_value(steps.values.at[token]),
            decay=steps.decays[token, self.place],
            strength=steps.strengths[token, self.place],
            overlap=steps.overlaps[token, self.key_place],
        )

    def read(self, state: Tile, step: Step) -> list[Sums]:
        """The first half of a token's work, after which its query's and key's registers are free."""
        return [tile.read(state, vector) for vector in ([step.key, step.query] if self.is_delta else [step.query])]

    def results(self, sums: list[Sums], step: Step) -> tuple[Value, Value]:
        """The second half, which mostly waits for other threads: the token's output, and its update."""
        *held, recalled = (settled(step.decay * each.sum(axis=0)) for each in sums)
        update = step.strength * (step.value - held[0] if self.is_delta else step.value)
        output = recalled + settled(step.overlap * update)
        return output if self.skip is None else output + settled(self.skip * step.value), update


def advanced(state: Tile, decay: Float[Array, ""], key: Key, update: Value) -> Tile:
    return tile.add_outer(state * decay, key, update)
