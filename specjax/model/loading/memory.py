"""Whether weights fit in memory, told from their shapes before any is read."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import jax
import psutil

from specjax.errors import ConfigError

# A container's limit, in cgroup versions 2 and 1. The host's figures do not show it.
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def check_fits_in_memory(name: str, needed: int, devices: Sequence[jax.Device] | None = None, advice: str = "") -> None:
    """Refuse weights of `needed` bytes, as loaded, unless they fit when split evenly over the devices.

    `advice` is a further remedy, and ends with a comma and a space.
    """
    devices = devices or jax.local_devices()[:1]
    if (free := free_device_bytes(devices)) is not None:
        where, remedy = f"{len(devices)} x {devices[0].device_kind}", "raise XLA_PYTHON_CLIENT_MEM_FRACTION"
    else:
        free, where, remedy = free_host_bytes(), "this machine", "use a 16-bit --dtype"
    if needed > free:
        raise ConfigError(
            f"{name} needs {needed / 1e9:.1f} GB for its weights, and {free / 1e9:.1f} GB is free on {where}. "
            f"Shrink it with --quantization, {advice}split it over GPUs with --tensor-parallel-size, or {remedy}."
        )


def free_device_bytes(devices: Sequence[jax.Device]) -> int | None:
    """For something that is split evenly over them. None if they have no memory of their own."""
    stats = [device.memory_stats() or {} for device in devices]
    if not all(each.get("bytes_limit") for each in stats):
        return None
    return len(devices) * min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)


def free_host_bytes() -> int:
    """It errs towards too much, so that what could run is never refused."""
    free = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(path.read_text()) - psutil.Process().memory_info().rss)
    return free + psutil.swap_memory().free
