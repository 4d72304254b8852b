"""Keeps lowered kernels. JAX lowers each anew for every program and process, which is most of a warm start."""

import functools
import hashlib
import threading
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.export import Exported

from specjax.kernels.cache_files import local_cache_folder, read_entry, write_entry
from specjax.kernels.device import device_profile

_PACKAGE = Path(__file__).parents[1]
_AS_THEY_ARE, _EXPORTING = "jax_export_ignore_forward_compatibility", threading.Lock()


def lowered_once(*settings: str) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a function that launches kernels, with its static `settings` given by name.

    Its results must be arrays, or tuples of them: an export that returns one of our own types cannot be saved.
    """

    def wrap(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def call(*arrays: Any, **named: Any) -> Any:
            # An export is for one GPU: it suits neither the interpreter nor the inside of a `shard_map`.
            if not device_profile().is_gpu or not jax.sharding.get_abstract_mesh().empty:
                return function(*arrays, **named)
            leaves, structure = jax.tree.flatten(arrays)
            shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
            return _exported(function, structure, shapes, **named).call(*leaves)

        return jax.jit(call, static_argnames=settings)

    return wrap


@functools.cache
def _exported(function: Any, structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...], **named: Any) -> Exported:
    """It is kept beside the compiled programs, if they are kept on a local disk."""
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves), **named))
    if (folder := local_cache_folder()) is None:
        return _export(flat, shapes)

    setting = _code_digest(), device_profile(), jax.config.jax_enable_x64
    key = setting, function.__module__, function.__name__, structure, shapes, named
    path = Path(folder, "specjax-kernels", _digest(repr(key).encode()).hex())
    if (data := read_entry(path)) is None:
        data = bytes(_export(flat, shapes).serialize())
        write_entry(path, data)
    return jax.export.deserialize(bytearray(data))


def _export(function: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> Exported:
    """By default an export rewrites its kernels for older runtimes. These are to stay as a jit would have them."""
    with _EXPORTING:
        before = getattr(jax.config, _AS_THEY_ARE)
        jax.config.update(_AS_THEY_ARE, True)
        try:
            return jax.export.export(function, platforms=["cuda"])(*shapes)
        finally:
            jax.config.update(_AS_THEY_ARE, before)


@functools.cache
def _code_digest() -> bytes:
    """Of all the code that a kernel's lowering can depend on."""
    files = sorted(
        file for folder in ("kernels", "paged_attention", "model") for file in (_PACKAGE / folder).rglob("*.py")
    )
    versions = f"{jax.__version__} {metadata.version('jaxlib')}".encode()
    return _digest(b"\0".join([versions, *(file.read_bytes() for file in files)]))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
