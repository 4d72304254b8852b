"""A matmul in which each row meets the matrix of its own expert.

The rows are laid out in tiles, each of one expert, by counting and with no sort. A kernel visits the tiles that are in
use, so it reads no other expert's weights. With few tokens an expert has one tile, and `Groups.experts` is the list of
distinct experts.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.invariant import stored
from specjax.kernels.matmul import xla
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.pytree import Struct, static

_LEAST_TILE = 16
_MOST_TILE = 128


class Groups(Struct):
    experts: Int[Array, " tiles"]  # of each tile, in rising order
    used: Int[Array, ""]  # how many of the tiles, from the first
    tokens: Int[Array, "tiles M"]  # that each row holds; T in a row that is empty
    places: Int[Array, "T k"]  # the row of each of a token's choices; past the last for a choice of no expert
    num_experts: int = static()

    @classmethod
    def of(cls, chosen: Int[Array, "T k"], num_experts: int, multiple: int = 1) -> Self:
        """A token's experts must differ. An id outside the range chooses none."""
        count, top_k = chosen.shape
        tiles, height = tiling(count, top_k, num_experts, multiple)
        is_chosen = chosen[..., None] == jnp.arange(num_experts)
        arrived = jnp.cumsum(is_chosen.any(axis=1), axis=0, dtype=jnp.int32)
        needed = -(-arrived[-1] // height)
        ends = jnp.cumsum(needed)
        rows = (ends - needed) * height + arrived - 1
        places = jnp.where(is_chosen, rows[:, None], tiles * height).min(axis=-1)
        tokens = jnp.full(tiles * height, count).at[places].set(jnp.arange(count)[:, None], mode="drop")
        experts = jnp.minimum((ends <= jnp.arange(tiles)[:, None]).sum(axis=1), num_experts - 1)
        return cls(experts, ends[-1], tokens.reshape(tiles, height), places, num_experts)

    @property
    def filled(self) -> Int[Array, " tiles"]:
        """How many of each tile's rows hold a token. They come first."""
        return (self.tokens < len(self.places)).sum(axis=1)

    def spread(self, x: Float[Array, "T K"]) -> Float[Array, "tiles M K"]:
        return x.at[self.tokens].get(mode="fill", fill_value=0)


def tiling(tokens: int, top_k: int, num_experts: int, multiple: int) -> tuple[int, int]:
    """The most tiles that can be in use, and their height, which is a multiple of this many rows.

    That is about an expert's share: a taller tile is mostly empty, and with a shorter one its weights are read again.
    """
    choices = tokens * top_k
    share = 1 << (-(-choices // num_experts) - 1).bit_length()
    height = min(tokens + -tokens % multiple, max(share, _LEAST_TILE), _MOST_TILE)
    awake = min(num_experts, choices)
    return min(awake * -(-tokens // height), (choices + awake * (height - 1)) // height), height


def collect(y: Float[Array, "tiles M N"], places: Int[Array, "T k"]) -> Float[Array, "T k N"]:
    """A choice of no expert gives zeros."""
    return y.reshape(-1, y.shape[-1]).at[places].get(mode="fill", fill_value=0)


def grouped_matmul(x: Float[Array, "tiles M K"], weight: Weight, groups: Groups) -> Float[Array, "tiles M N"]:
    """In XLA. `weight` has the N rows of each expert in turn. Tiles that are not in use give zeros.

    In 16 bits, a row's result has the same bits in any place, among any number of rows.
    """
    return stored(_by_tile(groups.num_experts, stored(x), weight, groups.experts, groups.used))


def _band(weight: Weight, expert: Int[Array, ""], rows: int) -> Weight:
    if isinstance(weight, QuantizedMatrix):
        return weight.band(expert * rows, rows)
    return lax.dynamic_slice_in_dim(weight, expert * rows, rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_tile(
    num_experts: int, x: Float[Array, "tiles M K"], weight: Weight, experts: Int[Array, " tiles"], used: Int[Array, ""]
) -> Float[Array, "tiles M N"]:
    rows = weight.shape[0] // num_experts

    def step(tile: Int[Array, ""], y: Float[Array, "tiles M N"]) -> Float[Array, "tiles M N"]:
        product = xla.multiply(x[tile], _band(weight, experts[tile], rows), x.dtype)
        return lax.dynamic_update_index_in_dim(y, product, tile, 0)

    return lax.fori_loop(0, used, step, jnp.zeros_like(x, shape=(*x.shape[:2], rows)))


type _Operands = tuple[Float[Array, "tiles M K"], Weight, Int[Array, " tiles"], Int[Array, ""]]


def _forward(
    num_experts: int, x: Float[Array, "tiles M K"], weight: Weight, experts: Int[Array, " tiles"], used: Int[Array, ""]
) -> tuple[Float[Array, "tiles M N"], _Operands]:
    return _by_tile(num_experts, x, weight, experts, used), (x, weight, experts, used)


def _backward(
    num_experts: int, operands: _Operands, change: Float[Array, "tiles M N"]
) -> tuple[Float[Array, "tiles M K"], Float[Array, "E*N K"] | None, None, None]:
    """JAX cannot reverse a loop of unknown length, and through a scan each tile would write every expert's gradient."""
    x, weight, experts, used = operands
    rows = change.shape[-1]
    dot = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)

    def to_inputs(tile: Int[Array, ""], total: Float[Array, "tiles M K"]) -> Float[Array, "tiles M K"]:
        band = _band(weight, experts[tile], rows)
        matrix = band.dense(x.dtype) if isinstance(band, QuantizedMatrix) else band
        return total.at[tile].set(dot(change[tile], matrix).astype(x.dtype))

    def to_weights(tile: Int[Array, ""], total: Float[Array, "E N K"]) -> Float[Array, "E N K"]:
        return total.at[experts[tile]].add(dot(change[tile].T, x[tile]))

    inputs = lax.fori_loop(0, used, to_inputs, jnp.zeros_like(x))
    if isinstance(weight, QuantizedMatrix):
        return inputs, None, None, None
    weights = lax.fori_loop(0, used, to_weights, jnp.zeros_like(x, jnp.float32, (num_experts, rows, x.shape[-1])))
    return inputs, weights.reshape(weight.shape).astype(weight.dtype), None, None


_by_tile.defvjp(_forward, _backward)
