"""Which kernel runs each operation.

A back end is a preset. Under "xla" everything runs in XLA. Under "mosaic" each operation takes its Hopper kernel,
unless that objects to the operation's own shape. "mosaic-sm80" is the same with the kernels for any card from Ampere
on, which fewer operations have. "native" has a CPU's kernels, which take any shape and dtype. Shapes are static, so all
of this is settled before a program runs.
"""

import dataclasses
from typing import Literal, cast

import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.errors import ConfigError
from specjax.kernels.device import device_profile
from specjax.kernels.native.library import native_library

type Backend = Literal["xla", "mosaic", "mosaic-sm80", "native"]


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str = ""  # why no kernel runs


def check_backend_name(requested: str) -> None:
    if requested not in ("auto", "xla", "mosaic", "mosaic-sm80", "native"):
        raise ConfigError(f"backend must be 'auto', 'xla', 'mosaic', 'mosaic-sm80' or 'native', not {requested!r}")


def choose_backend(requested: str, dtype: DTypeLike) -> Choice:
    """Resolve a back end's name, or "auto", for the default device and a model of this dtype."""
    check_backend_name(requested)
    if requested == "xla":
        return Choice("xla", "backend='xla' was asked for")
    backend = kernels_for(requested)
    objection = _native_objection() if backend == "native" else dtype_objection(dtype) or _device_objection(backend)
    if objection and requested == backend:
        raise refusal(backend, objection)
    return Choice("xla", objection) if objection else Choice(backend)


def kernels_for(requested: str) -> Backend:
    """The kernels that a request would take, if nothing objected."""
    if requested in ("mosaic", "mosaic-sm80", "native"):
        return cast(Backend, requested)
    device = device_profile()
    if device.is_cpu:
        return "native"
    return "mosaic" if device.is_hopper else "mosaic-sm80"


def fastest_dtype() -> str | None:
    """None if weights run fastest as they are stored. XLA's 16-bit matmuls are slow on a CPU."""
    return "float32" if device_profile().is_cpu and native_library().objection else None


def choose_kernel(
    backend: Backend, objection: str | None, *, has_sm80: bool = False, has_native: bool = False
) -> Choice:
    """For one operation, given what its GPU kernel has against its shape."""
    if backend == "xla":
        return Choice("xla", "the back end is xla")
    if backend == "native":
        return Choice("native") if has_native else Choice("xla", "it has no kernel for this")
    if backend == "mosaic-sm80" and not has_sm80:
        return Choice("xla", "only Hopper has a kernel for it")
    return Choice("xla", objection) if objection else Choice(backend)


def refusal(backend: str, objection: str) -> ConfigError:
    return ConfigError(f"The {backend!r} back end cannot run here: {objection}. Use backend='auto' or 'xla'.")


def dtype_objection(dtype: DTypeLike) -> str | None:
    dtype = jnp.dtype(dtype)
    return None if dtype in (jnp.bfloat16, jnp.float16) else f"it needs bfloat16 or float16, not {dtype}"


def _native_objection() -> str | None:
    device = device_profile()
    return native_library().objection if device.is_cpu else f"it needs a CPU, and this device is {device.kind!r}"


def _device_objection(backend: Backend) -> str | None:
    device = device_profile()
    if backend == "mosaic-sm80":
        return None if device.has_mma else f"it needs an NVIDIA GPU from Ampere on, and this device is {device.kind!r}"
    return None if device.is_hopper else f"it needs a Hopper GPU, and this device is {device.kind!r}"
