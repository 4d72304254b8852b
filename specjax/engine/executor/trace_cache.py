"""Finds a program in JAX's compile cache without tracing or lowering it, which is most of a second start.

JAX's key is a hash of the lowered program. This cache maps what decides that program to JAX's key, and holds the little
that JAX wraps around an executable. JAX has no public way to either: pyproject.toml allows only the versions that this
is tested on. `serialize_executable` will not do, as what it makes of a CPU program from the compile cache cannot run.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import io
import logging
import os
import pickle
import platform
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from specjax.errors import ConfigError
from specjax.kernels.cache_files import local_cache_folder, read_entry, write_entry
from specjax.kernels.device import device_profile, host_cores
from specjax.kernels.lowering_cache import lowering_elsewhere
from specjax.kernels.lowering_workers import LoweringWorkers
from specjax.kernels.native.library import native_library

_LOADING_EVENT = "/specjax/compile/load"  # reported as JAX reports the stages of compiling
_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "ml_dtypes")
_KNOWN_CODE = ("specjax", "builtins", "collections", *_LIBRARIES)
_VARIABLES = ("XLA_FLAGS", "JAX_", "CUDA_ROOT", "CUDA_MPS_", "LIBTPU_")
# JAX's settings that change no program. The last is switched on and off while kernels are lowered.
_INERT = ("compilation_cache", "persistent_cache", "log_", "logging", "export_ignore_forward_compatibility")
_LOADED_EARLY = 8  # enough for a first answer

_log = logging.getLogger("specjax")
_asked = threading.local()  # `key` is the last that this thread looked up in JAX's cache


@dataclasses.dataclass(frozen=True)
class _Entry:
    executable: Any
    arguments: int  # how many are not static
    inputs: list[Any]  # what JAX knows of each of their leaves
    results: Any  # a tree's structure


class TraceCache:
    """A program's key covers specjax's source, the libraries' versions, the device, JAX's settings and its arguments.

    A program with anybody else's code in its arguments, such as a logits processor, has no key and is always traced.
    """

    def __init__(self, label: str) -> None:
        """The programs that the last engine with this `label` began with start to load now, beside its weights."""
        if (folder := local_cache_folder()) is None:
            raise ConfigError("trace_cache needs JAX's compile cache on a local disk; set JAX_COMPILATION_CACHE_DIR")
        self._folder = folder / "specjax-traces"
        self._code = _code_digest()  # now, since an upgrade may replace the files under a running server
        self._setting_names = [name for name in sorted(jax.config.values) if not _is_inert(name)]
        _watch_keys()
        if device_profile().has_mma:
            importlib.import_module("jax.experimental.mosaic.gpu")  # it tells XLA where its kernels' runtime is
        if device_profile().is_cpu:
            native_library()  # a program that calls its kernels cannot be loaded before them

        self._lock = threading.Lock()
        self._first_keys: list[str] = []
        self._list = self._folder / f"first-{hashlib.sha256(repr((self._code, label)).encode()).hexdigest()}"
        self._listed = (read_entry(self._list) or b"").decode().split()
        pool = ThreadPoolExecutor(max(host_cores() - 1, 1), "specjax-loader")
        self._early = {key: pool.submit(_load, self._folder / key) for key in self._listed}
        pool.shutdown(wait=False)

        self._workers = LoweringWorkers(host_cores()) if device_profile().is_hopper else None
        if self._workers and not self._listed:
            self._workers.start()

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """For a program that was not found. Other processes lower its kernels, from the same source on disk."""
        return lowering_elsewhere(self._workers.submit) if self._workers else contextlib.nullcontext()

    def program(self, name: str, arguments: Sequence[Any], compile: Callable[[], Compiled]) -> Compiled:
        """`arguments` are those that `compile` lowers it for, with shapes in place of arrays."""
        key = self._key(name, arguments)
        if key is None:
            return compile()
        self._note(key)
        early = self._early.pop(key, None)
        with _reported():
            found = early.result() if early and not early.cancel() else _load(self._folder / key)
        if found is not None:
            structure = jax.tree.structure((tuple(arguments[: found.arguments]), {}))
            return Compiled(found.executable, [], jax.tree.unflatten(structure, found.inputs), found.results)
        _asked.key = None
        compiled = compile()
        if _asked.key is not None:  # or JAX had it in memory
            _keep(self._folder / key, compiled, _asked.key)
        return compiled

    def _note(self, key: str) -> None:
        with self._lock:
            if len(self._first_keys) < _LOADED_EARLY:
                self._first_keys.append(key)
                if key not in self._listed:
                    self._listed = list(self._first_keys)
                    write_entry(self._list, "\n".join(self._listed).encode())

    def _key(self, name: str, arguments: Sequence[Any]) -> str | None:
        settings = jax.config.values
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
        surroundings = (
            self._code,
            _machine(),
            [(setting, settings[setting]) for setting in self._setting_names],
            [item for item in variables if not _is_inert(item[0])],
        )
        leaves, structure = jax.tree.flatten(arguments)
        file = io.BytesIO()
        try:
            _Describer(file).dump((name, repr(surroundings), structure, [*map(_described, leaves)]))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            _log.debug("The program %s is traced at every start: %s", name, error)
            return None
        return f"{name}-{hashlib.sha256(file.getvalue()).hexdigest()}"


class _Describer(pickle.Pickler):
    """Writes values only to be hashed. It refuses code that the key does not cover."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or the bytes would tell which equal values are one object

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        owner = value if is_code else type(value)
        if str(owner.__module__).partition(".")[0] not in (*_KNOWN_CODE, "copyreg"):
            raise pickle.PicklingError(f"it depends on {owner!r}")
        if not is_code and dataclasses.is_dataclass(value):  # without what it has cached since it was made
            return tuple, ([owner, *(getattr(value, field.name) for field in dataclasses.fields(value))],)
        return NotImplemented


def _described(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.shape, str(leaf.dtype), leaf.weak_type, repr(leaf.sharding)
    return (leaf.shape, str(leaf.dtype)) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _is_inert(name: str) -> bool:
    return any(part in name.lower() for part in _INERT)


@functools.cache
def _code_digest() -> str:
    files = sorted(_PACKAGE.rglob("*.py"))
    versions = [f"{library} {metadata.version(library)}".encode() for library in _LIBRARIES]
    return hashlib.sha256(b"\0".join([*versions, *(file.read_bytes() for file in files)])).hexdigest()


@functools.cache
def _machine() -> tuple[Any, ...]:
    """Machines may share a cache, and a CPU's programs use whatever instructions it has."""
    device = jax.local_devices()[0]
    processor = [platform.machine(), platform.processor()]
    if device_profile().is_cpu and (info := Path("/proc/cpuinfo")).exists():
        lines = info.read_text().splitlines()
        processor += sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})
    return platform.python_version(), device.client.platform_version, device_profile(), processor


@functools.cache
def _watch_keys() -> None:
    from jax._src import compilation_cache

    read = compilation_cache.get_executable_and_time

    def note_and_read(key: str, *arguments: Any, **named: Any) -> Any:
        _asked.key = key
        return read(key, *arguments, **named)

    compilation_cache.get_executable_and_time = note_and_read  # type: ignore[assignment]


def _keep(path: Path, compiled: Any, jax_key: str) -> None:
    device = jax.local_devices()[0]
    executable = compiled.runtime_executable()

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, jax.Device):
                return "device", value.id
            return ("executable", jax_key) if value is executable else ("client", 0) if value is device.client else None

    if compiled._params.const_args:
        return
    inputs, _ = compiled.args_info
    file = io.BytesIO()
    Writer(file).dump(
        _Entry(compiled._executable._unloaded_executable, len(inputs), jax.tree.leaves(inputs), compiled.out_tree)
    )
    write_entry(path, file.getvalue())


def _load(path: Path) -> _Entry | None:
    """None if this entry or JAX's is missing or damaged."""
    if (data := read_entry(path)) is None:
        return None
    try:
        entry = _Reader(io.BytesIO(data)).load()
        return dataclasses.replace(entry, executable=entry.executable.load())
    except Exception:
        _log.debug("Loading %s failed", path, exc_info=True)
        return None


class _Reader(pickle.Unpickler):
    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        from jax._src import compilation_cache
        from jax._src.lib import xla_client

        kind, name = reference
        device = jax.local_devices()[0]
        if kind == "client":
            return device.client
        if kind == "device":
            return {each.id: each for each in jax.local_devices()}[name]
        executable, _ = compilation_cache.get_executable_and_time(
            name, None, device.client, xla_client.DeviceList((device,))
        )
        if executable is None:
            raise LookupError(f"JAX's cache no longer has {name}")
        return executable


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    began = time.time()
    jax.monitoring.record_scalar(_LOADING_EVENT, began)
    try:
        yield
    finally:
        jax.monitoring.record_event_time_span(_LOADING_EVENT, began, time.time())
