"""Indexing each row of a batch with indices of its own."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def take(values: Array, index: Int[Array, "B ..."]) -> Array:
    """`values[b, index[b, ...]]` for each row b. Axes of `values` past the second come along."""
    rows = jnp.arange(len(values)).reshape(-1, *[1] * (index.ndim - 1))
    return values.at[rows, index].get(mode="clip", wrap_negative_indices=False)
