"""The compiled kernels, loaded and made known to XLA."""

import ctypes
import dataclasses
import functools
import logging
import math
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Array

from specjax.errors import ConfigError
from specjax.kernels.cache_files import user_cache_folder
from specjax.kernels.device import host_cores
from specjax.kernels.native.build import built_library
from specjax.kernels.norm import Norm

_HANDLERS = ("specjax_matmul", "specjax_grouped_matmul", "specjax_cache_write", "specjax_attention")
_THREADS = "SPECJAX_CPU_THREADS"
_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_log = logging.getLogger("specjax")
_loading = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Library:
    instructions: str = ""
    threads: int = 0
    objection: str | None = None  # why there is none


def native_library() -> Library:
    with _loading:
        return _library()


def kernel(name: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    """A handler as a function of arrays. `results` has their shapes, and `aliases` the operands that they overwrite."""
    if objection := native_library().objection:
        raise ConfigError(f"The 'native' back end cannot run here: {objection}")
    call = jax.ffi.ffi_call(name, results, input_output_aliases=aliases, vmap_method="sequential")

    def checked(*operands: Array, **attributes: Any) -> Any:
        for array in jax.tree.leaves((operands, results)):
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize not in (2, 4):
                raise ConfigError(f"The 'native' back end has no kernels for {dtype}; use backend='xla'")
        return call(*operands, **attributes)

    return checked


def or_empty(operand: Array | None) -> Array:
    """A handler takes an operand with no elements for one that is left out."""
    return jnp.zeros(0, jnp.float32) if operand is None else operand


def norm_attributes(norm: Norm | None, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}eps": np.float32(0 if norm is None else norm.eps),
        f"{prefix}zero_centered": norm is not None and norm.zero_centered,
    }


def thread_count() -> int:
    """One for each core. A core's second hardware thread adds no bandwidth, and threads beyond a quota stall all."""
    if asked := os.environ.get(_THREADS, "").strip():
        if not asked.isdecimal() or not 1 <= int(asked) <= 1024:
            raise ConfigError(f"{_THREADS} must be a whole number from 1 to 1024, not {asked!r}")
        return int(asked)
    cores = min(host_cores(), psutil.cpu_count(logical=False) or host_cores())
    quota, period = _QUOTA.read_text().split() if _QUOTA.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


@functools.cache
def _library() -> Library:
    threads = thread_count()
    try:
        library = _loaded()
    except (ConfigError, OSError) as error:
        _log.warning("This CPU runs everything in XLA, at a fraction of the native back end's speed: %s", error)
        return Library(objection=str(error))
    library.specjax_set_threads(threads)
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    library.specjax_instructions.restype = ctypes.c_char_p
    return Library(library.specjax_instructions().decode(), threads)


def _loaded() -> ctypes.CDLL:
    """Where the cache cannot be used, each process compiles. The back end, and so the text, must not depend on it."""
    try:
        return ctypes.CDLL(str(built_library(user_cache_folder() / "kernels")))
    except OSError:
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(built_library(Path(folder))))
