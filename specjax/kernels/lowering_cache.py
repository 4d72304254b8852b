"""Keeps lowered kernels. JAX lowers each anew for every program and process, which is most of a warm start."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.export import Exported
from jax.extend.core import Primitive
from jax.interpreters import mlir

from specjax.kernels.cache_files import local_cache_folder, read_entry, write_entry
from specjax.kernels.device import device_profile

# It has the kernel lowered and written to its path. If that fails, the kernel is lowered here, which shows the cause.
type Submit = Callable[["Kernel"], Future[None]]

_submit = contextvars.ContextVar[Submit | None]("submit", default=None)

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
            kernel = Kernel(function, structure, shapes, tuple(named.items()))
            if (submit := _submit.get()) is None:
                return _exported(kernel).call(*leaves)
            return _call_later(kernel, submit, leaves)

        return jax.jit(call, static_argnames=settings)

    return wrap


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function that is `lowered_once`, for these arguments."""

    function: Callable[..., Any]
    structure: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    settings: tuple[tuple[str, Any], ...]

    def flat(self) -> Any:
        return jax.jit(
            lambda *leaves: self.function(*jax.tree.unflatten(self.structure, leaves), **dict(self.settings))
        )

    @property
    def path(self) -> Path | None:
        """It is kept beside the compiled programs, if they are kept on a local disk."""
        if (folder := local_cache_folder()) is None:
            return None
        setting = code_digest(), device_profile(), jax.config.jax_enable_x64
        key = setting, self.function.__module__, self.function.__name__, self.structure, self.shapes, self.settings
        return Path(folder, "specjax-kernels", _digest(repr(key).encode()).hex())

    def serialized(self) -> bytes:
        return bytes(_export(self.flat(), self.shapes).serialize())


@contextlib.contextmanager
def lowering_elsewhere(submit: Submit) -> Iterator[None]:
    """In this block, tracing hands each new kernel to `submit` and goes on. Lowering the program waits for them."""
    token = _submit.set(submit)
    try:
        yield
    finally:
        _submit.reset(token)


def _call_later(kernel: Kernel, submit: Submit, leaves: list[Any]) -> Any:
    if kernel.path and kernel.path.exists():
        lowered = None
        shapes = jax.tree.unflatten(_exported(kernel).out_tree, _exported(kernel).out_avals)
    else:
        lowered = submit(kernel)
        shapes = kernel.flat().eval_shape(*kernel.shapes)
    results, structure = jax.tree.flatten(shapes)
    avals = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return jax.tree.unflatten(structure, _LATER.bind(*leaves, kernel=kernel, lowered=lowered, avals=avals))


def _call_now(*leaves: Any, kernel: Kernel, lowered: Future[None] | None, avals: object) -> list[Any]:
    if lowered is not None:
        lowered.result()
    return jax.tree.leaves(_exported(kernel).call(*leaves))


_LATER = Primitive("kernel")
_LATER.multiple_results = True
_LATER.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(_LATER, mlir.lower_fun(_call_now, multiple_results=True))


@functools.cache
def _exported(kernel: Kernel) -> Exported:
    if (path := kernel.path) is None:
        return _export(kernel.flat(), kernel.shapes)
    if (data := read_entry(path)) is None:
        data = kernel.serialized()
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
def code_digest() -> bytes:
    """Of all the code that a kernel's lowering can depend on."""
    files = sorted(
        file for folder in ("kernels", "paged_attention", "model") for file in (_PACKAGE / folder).rglob("*.py")
    )
    versions = f"{jax.__version__} {metadata.version('jaxlib')}".encode()
    return _digest(b"\0".join([versions, *(file.read_bytes() for file in files)]))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
