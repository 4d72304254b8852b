"""Keeps the engine's programs as they were lowered. JAX's cache spares the compiler, but not tracing and lowering."""

import io
import pickle
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import jax

from specjax.kernels import lowering_cache

# The packages whose code a kept lowering is tied to, and those that hold only plain data.
_KNOWN = ("specjax", "jax", "jaxlib", "flax", "numpy", "ml_dtypes", "builtins", "collections", "copyreg")


class _KeyPickler(pickle.Pickler):
    """A user's drafter, family or function may be edited between runs, and its name would not show that."""

    def reducer_override(self, value: Any) -> Any:
        owner = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
        if str(owner.__module__).partition(".")[0] not in _KNOWN:
            raise pickle.PicklingError(f"{owner!r} is not specjax's own")
        return NotImplemented


def call_kept(function: Callable[..., Any], arrays: Sequence[Any], settings: Sequence[Any]) -> Any:
    """`function(*arrays, *settings)` inside a `jax.jit`. It is traced only if no earlier process has kept it."""
    leaves, structure = jax.tree.flatten(arrays)
    types = [(leaf.shape, leaf.dtype, jax.typeof(leaf).weak_type) for leaf in leaves]
    key = _key(function.__module__, function.__name__, structure, repr(types), settings)
    if key is None:
        return function(*arrays, *settings)

    def lower() -> bytes:
        returned = []

        def flat(*leaves: Any) -> list[Any]:
            results, shape = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves), *settings))
            returned.append(shape)
            return results

        shapes = [jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in types]
        exported = lowering_cache.export(jax.jit(flat), shapes, jax.export.default_export_platform())
        return pickle.dumps((exported.serialize(), returned[0]))

    # The folder holds machine code as well, so it is trusted as far as a pickle needs.
    serialized, returned = pickle.loads(lowering_cache.kept("programs", key, lower))
    return jax.tree.unflatten(returned, jax.export.deserialize(serialized).call(*leaves))


def _key(*parts: Any) -> bytes | None:
    """None if the program is not to be kept."""
    if not lowering_cache.is_keeping():
        return None
    file = io.BytesIO()
    pickler = _KeyPickler(file)
    pickler.fast = True  # so that the bytes do not depend on which equal objects are the same
    try:
        pickler.dump(parts)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):  # what pickle raises for what it cannot name
        return None
    return file.getvalue()
