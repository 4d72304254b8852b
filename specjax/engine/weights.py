"""Weights that the caller already holds on the device."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.errors import ConfigError


def snapshot[T](module: T, dtype: DTypeLike | None = None) -> T:
    """A new module over the same arrays, which later changes to the caller's module do not reach.

    An array is copied only to cast it or to bring it to the default device. None is ever donated or written.
    """

    def adopt(array: jax.Array) -> jax.Array:
        # Naming the device also pins the array to it, so that programs see new values as the same kind of argument.
        array = jax.device_put(array, jax.devices()[0])
        return array.astype(dtype) if dtype is not None and jnp.issubdtype(array.dtype, jnp.floating) else array

    return jax.tree.map(adopt, module)


def with_values[M: nnx.Module](module: M, values: M | nnx.State, dtype: DTypeLike) -> M:
    """`module` with the arrays of `values`, which must match it name for name and shape for shape."""
    if not isinstance(values, nnx.Module | nnx.State):
        raise ConfigError(f"New weights must be an NNX model or its nnx.State, not {type(values).__name__}")
    graph, state = nnx.split(module)
    new_state = nnx.state(values) if isinstance(values, nnx.Module) else values
    old, new = _by_name(state), _by_name(new_state)
    for name in sorted(old.keys() | new.keys()):
        have, want = (list(arrays[name].shape) if name in arrays else "absent" for arrays in (new, old))
        if have != want:
            raise ConfigError(f"The new weights do not fit the model: {name} is {have}, and should be {want}")
    return snapshot(nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), [new[name] for name in old])), dtype)


def _by_name(state: nnx.State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
