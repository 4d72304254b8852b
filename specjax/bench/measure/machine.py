"""The hardware and the library versions that a result came from."""

import os
import platform
from importlib import metadata
from typing import Any

import jax

from specjax.kernels.device import host_cores

_LIBRARIES = ("specjax", "jax", "jaxlib", "flax", "numpy", "transformers")


def describe_machine() -> dict[str, Any]:
    device = jax.devices()[0]
    return {
        "device": device.device_kind,
        "runtime": " ".join(device.client.platform_version.split()),
        "system": platform.platform(),
        "cores": host_cores(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "python": platform.python_version(),
        **{library: _version(library) for library in _LIBRARIES},
    }


def peak_memory_gb() -> float | None:
    """The most that this process has held on the device, if the device keeps count."""
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return peak and peak / 1e9


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"
