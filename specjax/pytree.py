"""The base of every piece of device state: a frozen dataclass that JAX can pass through `jit` and loops."""

import dataclasses
import math
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as a setting. It must be hashable, and each value of it compiles its own program."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
class Struct:
    """Subclasses become frozen dataclasses and pytrees. Fields are arrays unless they are marked `static()`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def rebuilt[T](tree: T) -> T:
    """New containers, or modules, over the same arrays."""
    return jax.tree.map(lambda array: array, tree)


def shapes_of[T](tree: T) -> T:
    """With abstract arrays, which are on no device."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)


def size_of(tree: Any) -> int:
    """The bytes of a pytree's arrays, which may be abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def to_words(tree: Any) -> Any:
    """One array of int32, from leaves that are booleans or have 32 bits. It is on the host if they all are."""
    leaves = [leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32) for leaf in jax.tree.leaves(tree)]
    on_device = any(isinstance(leaf, jax.Array) for leaf in leaves)
    return (jnp if on_device else np).concatenate([leaf.ravel() for leaf in leaves])


def from_words[T](words: Int32[Array, " n"], like: T) -> T:
    """The inverse, on the device, for a tree with the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = jnp.split(words, np.cumsum([leaf.size for leaf in leaves])[:-1])
    typed = (
        (part != 0 if leaf.dtype == bool else part.view(leaf.dtype)).reshape(leaf.shape)
        for part, leaf in zip(parts, leaves, strict=True)
    )
    return jax.tree.unflatten(structure, typed)
