"""Large arrays for timing. They never hold zeros, which a GPU moves and multiplies with less power, and so faster."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_DISTINCT_ROWS = 1021


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def random_array(shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "..."]:
    """A few random rows over and over, so that an array that fills the device needs no room for random bits."""
    rows = jax.random.normal(jax.random.key(0, impl="rbg"), (_DISTINCT_ROWS, shape[-1])).astype(dtype)
    index = jnp.arange(math.prod(shape[:-1])) % _DISTINCT_ROWS
    return rows.at[index].get(mode="promise_in_bounds").reshape(shape)
