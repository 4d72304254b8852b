"""Which kernel runs each operation.

A back end is a preset. Under "xla" everything runs in XLA. Under "mosaic" each operation takes its Hopper kernel,
unless that objects to the operation's own shape. Shapes are static, so all of this is settled before a program runs.
"""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.errors import ConfigError
from specjax.kernels.device import device_profile

type Backend = Literal["xla", "mosaic"]


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str = ""  # why the Hopper kernel does not run


def check_backend_name(requested: str) -> None:
    if requested not in ("auto", "xla", "mosaic"):
        raise ConfigError(f"backend must be 'auto', 'xla' or 'mosaic', not {requested!r}")


def choose_backend(requested: str, dtype: DTypeLike) -> Choice:
    """Resolve "auto", "xla" or "mosaic" for the default device and a model of this dtype."""
    check_backend_name(requested)
    if requested == "xla":
        return Choice("xla", "backend='xla' was asked for")
    objection = dtype_objection(dtype) or _device_objection()
    if objection and requested == "mosaic":
        raise refusal(objection)
    return choose_kernel("mosaic", objection)


def choose_kernel(backend: Backend, objection: str | None) -> Choice:
    """For one operation, given what its Hopper kernel has against its shape."""
    if backend == "xla":
        return Choice("xla", "the back end is xla")
    return Choice("xla", objection) if objection else Choice("mosaic")


def refusal(objection: str) -> ConfigError:
    return ConfigError(f"The 'mosaic' back end cannot run here: {objection}. Use backend='auto' or 'xla'.")


def dtype_objection(dtype: DTypeLike) -> str | None:
    dtype = jnp.dtype(dtype)
    return None if dtype in (jnp.bfloat16, jnp.float16) else f"it needs bfloat16 or float16, not {dtype}"


def _device_objection() -> str | None:
    device = device_profile()
    return None if device.is_hopper else f"it needs a Hopper GPU, and this device is {device.kind!r}"
