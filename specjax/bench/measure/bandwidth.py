"""How fast this device moves memory. A weak test would flatter every share, so the best of several counts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.bench.measure.timing import time_passes
from specjax.bench.results.report import Report
from specjax.bench.workloads.arrays import random_array
from specjax.kernels.device import device_profile
from specjax.model.streaming import on_device, on_host

_GPU_BYTES, _CPU_BYTES = 2**31, 2**28
_WIDTH = 4096
_MOST_PASSES = 100

# Each is given a large matrix and its own last result, and comes with how many times it moves the matrix's size.
_TESTS: dict[str, tuple[int, Callable[[Array, Array], Array]]] = {
    "copy": (2, lambda matrix, _: jnp.copy(matrix)),
    "negate in place": (2, lambda _, last: -last),
    "sum rows": (1, lambda matrix, _: matrix.sum(axis=1)),
    "multiply by 8 vectors": (1, lambda matrix, _: matrix[:8] @ matrix.T),
}


def measure_bandwidth(report: Report) -> float:
    """The best, in bytes a second. Every test goes into the report."""
    size, dtype = (_CPU_BYTES, jnp.float32) if device_profile().is_cpu else (_GPU_BYTES, jnp.bfloat16)
    matrix = random_array((size // _WIDTH // jnp.dtype(dtype).itemsize, _WIDTH), dtype)
    rates = {name: moves * size / _seconds(step, matrix) for name, (moves, step) in _TESTS.items()}
    report.tables["bandwidth"] = [{"test": name, "gb_per_s": rate / 1e9} for name, rate in rates.items()]
    return max(rates.values())


def measure_bus(report: Report) -> float:
    """From the host's pinned memory to the device, in bytes a second."""
    size = _CPU_BYTES if device_profile().is_cpu else _GPU_BYTES // 2
    array = on_host(np.ones(size, np.int8))

    def run(count: int) -> None:
        for _ in range(count):
            jax.block_until_ready(on_device(array))

    rate = size / time_passes(run, most=_MOST_PASSES).seconds
    report.table("bandwidth").append({"test": "host to device", "gb_per_s": rate / 1e9})
    return rate


def _seconds(step: Callable[[Array, Array], Array], matrix: Array) -> float:
    program = jax.jit(step, donate_argnums=1, keep_unused=True)
    result = jax.eval_shape(step, matrix, matrix)
    last = random_array(result.shape, result.dtype)

    def run(count: int) -> Array:
        nonlocal last
        for _ in range(count):
            last = program(matrix, last)
        return last

    return time_passes(run, most=_MOST_PASSES).seconds
