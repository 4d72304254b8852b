"""Keeps lowered kernels. JAX lowers each anew for every program and process, which is most of a warm start."""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.export import Exported

from specjax.atomic import write_atomically
from specjax.kernels.device import device_profile

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = 32
_AS_THEY_ARE = "jax_export_ignore_forward_compatibility"
_CHANGE_NOTHING = (_AS_THEY_ARE, "jax_compilation_cache_dir")


class _KernelsAsTheyAre:
    """By default an export rewrites its kernels for older runtimes. The switch is global, and exports overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._before: list[bool] = []

    def __enter__(self) -> None:
        with self._lock:
            self._before.append(getattr(jax.config, _AS_THEY_ARE))
            jax.config.update(_AS_THEY_ARE, True)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            jax.config.update(_AS_THEY_ARE, self._before.pop())


_kernels_as_they_are = _KernelsAsTheyAre()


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
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves), **named))
    if not is_keeping():
        return export(flat, shapes, "cuda")
    key = function.__module__, function.__name__, structure, shapes, named
    data = kept("kernels", repr(key).encode(), lambda: bytes(export(flat, shapes, "cuda").serialize()))
    return jax.export.deserialize(bytearray(data))


def is_keeping() -> bool:
    """Whether compiled programs are kept, and on a local disk."""
    folder = jax.config.jax_compilation_cache_dir
    return bool(folder) and "://" not in folder and jax.config.jax_enable_compilation_cache


def kept(kind: str, key: bytes, make: Callable[[], bytes]) -> bytes:
    """From beside the compiled programs, if this very code made it before, for this device and under these settings."""
    settings = {name: value for name, value in jax.config.values.items() if name not in _CHANGE_NOTHING}
    name = _digest(_code_digest() + repr((device_profile(), sorted(settings.items()))).encode() + key).hex()
    path = Path(jax.config.jax_compilation_cache_dir, f"specjax-{kind}", name)
    if (data := _read(path)) is None:
        data = make()
        with contextlib.suppress(OSError):  # the next start is only slower for it
            write_atomically(path, _digest(data) + data)
    return data


def export(function: Any, shapes: Sequence[jax.ShapeDtypeStruct], platform: str) -> Exported:
    with _kernels_as_they_are:
        return jax.export.export(function, platforms=[platform])(*shapes)


def _read(path: Path) -> bytes | None:
    """None for a file that is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[_DIGEST_BYTES:] if stored[:_DIGEST_BYTES] == _digest(stored[_DIGEST_BYTES:]) else None


@functools.cache
def _code_digest() -> bytes:
    """Of all the code that a lowering can depend on."""
    files = sorted(_PACKAGE.rglob("*.py"))
    versions = " ".join(map(metadata.version, ("jax", "jaxlib", "flax", "numpy"))).encode()
    return _digest(b"\0".join([versions, *(file.read_bytes() for file in files)]))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
