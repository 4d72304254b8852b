"""What passes between host and device, in few arrays: each transfer costs a GPU's host about 0.1 ms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int32

from specjax.pytree import Struct


class Report(Struct):
    """What a burst did to each of its rows."""

    rows: Int[Array, "n 3"]  # status, tokens emitted, and the drafter's length
    tokens: Int[Array, "n W 4"]  # the id, then `TokenLog.origins`


def to_words(tree: Any) -> Int32[np.ndarray, " n"]:
    """The leaves are booleans, or have 32 bits."""
    leaves = [leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32) for leaf in jax.tree.leaves(tree)]
    return np.concatenate(leaves, axis=None)


def from_words[T](words: Int32[Array, " n"], like: T) -> T:
    """The inverse, on the device, for a tree with the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = jnp.split(words, np.cumsum([leaf.size for leaf in leaves])[:-1])
    typed = (
        (part != 0 if leaf.dtype == bool else part.view(leaf.dtype)).reshape(leaf.shape)
        for part, leaf in zip(parts, leaves, strict=True)
    )
    return jax.tree.unflatten(structure, typed)
