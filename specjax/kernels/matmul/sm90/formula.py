"""The steps around a matmul's sum, which every kernel has to take alike, to the last bit."""

import functools

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.activations import Activation, activate
from specjax.kernels.sm90 import EIGHT_ROWS, Ref

_COLUMNS = 64


def no_squares(tokens: int) -> Float[Array, "T 64"]:
    return plgpu.layout_cast(jnp.zeros((tokens, _COLUMNS), jnp.float32), EIGHT_ROWS)


def add_squares(squares: Float[Array, "T 64"], x: Float[Array, "T depth"]) -> Float[Array, "T 64"]:
    """A running sum for each column, so that the depth of a step plays no part. A segment ends by summing the row."""
    for start in range(0, x.shape[1], _COLUMNS):
        squares += jnp.square(x[:, start : start + _COLUMNS].astype(jnp.float32))
    return squares


def squares_of_one(token: Ref) -> Float[Array, ""]:
    """The sum of one token's squares, in the same order."""
    parts = [token.at[start : start + _COLUMNS] for start in range(0, token.shape[0], _COLUMNS)]
    loaded = [plgpu.load(part, layout=EIGHT_ROWS.reduce(0), optimized=False) for part in parts]
    return functools.reduce(jnp.add, [jnp.square(part.astype(jnp.float32)) for part in loaded]).sum()


def norm_factor(squares: Float[Array, " T"], inputs: int, eps: float) -> Float[Array, " T"]:
    """It is one number for a token, so it can wait until after the sum."""
    return lax.rsqrt(squares / inputs + eps)


def activated(
    sums: list[Float[Array, "T band"]],
    scales: list[Float[Array, "T band"]] | None,
    factors: Float[Array, "T band"] | None,
    biases: list[Float[Array, "T band"]] | None,
    gate: Activation | None,
) -> Float[Array, "T band"]:
    """The lists have an entry for each half of a gated weight."""
    halves = []
    for half, y in enumerate(sums):
        if scales is not None:
            y *= scales[half]
        if factors is not None:
            y *= factors
        if biases is not None:
            y += biases[half]
        halves.append(y)
    return halves[0] if gate is None else activate(gate, halves[0]) * halves[1]
