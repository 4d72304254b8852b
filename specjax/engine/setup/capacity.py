"""How long a row may grow, how many may run at once, and how large the pool is."""

import dataclasses
import logging
from collections.abc import Callable

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from specjax.decode.drafting.drafter import Drafter
from specjax.decode.state import Pools, pages_per_row, slots_per_round
from specjax.engine.executor.speculation_levels import SpeculationLevels
from specjax.engine.params.fields import check_count, is_integer, is_number
from specjax.engine.params.limits import MAX_NUM_SEQS
from specjax.engine.scheduler.buffer_allocator import fsm_table_cells
from specjax.errors import ConfigError
from specjax.kernels.device import device_profile
from specjax.model.config import LlamaConfig
from specjax.model.families.llama import Llama
from specjax.model.parallel.mesh import mesh_of
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.paged_attention.windows import widest
from specjax.pytree import size_of

_SHARE_OF_FREE_MEMORY = 0.5  # by default, the rest is for whatever else the caller runs on the device
_UNFRAGMENTED = 0.97
_COPIES_OF_LOGITS = 5
_CPU_POOL_BYTES = 2**30  # a CPU runs few rows at once, so by default its pool grows past this only to hold one

_log = logging.getLogger("specjax")


@dataclasses.dataclass(frozen=True)
class Window:
    """What a row has to keep if no layer, of the target or of the drafter, sees all of it."""

    sink_pages: int
    horizon: int  # in slots
    most_pages: int  # at any one time


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    pages: int  # not counting the spare one
    window: Window | None = None


def chunk_widths(max_model_len: int) -> tuple[int, ...]:
    """The sizes of prefill's programs."""
    first, *wider = device_profile().prefill_widths
    return first, *(width for width in wider if width <= 2 * max_model_len)


def most_rows(max_num_seqs: int | None) -> int:
    if max_num_seqs is not None and not is_integer(max_num_seqs, 1, MAX_NUM_SEQS):
        raise ConfigError(f"max_num_seqs must be an integer from 1 to {MAX_NUM_SEQS}, not {max_num_seqs!r}")
    return max_num_seqs or device_profile().max_num_seqs


def check_capacity_settings(
    config: LlamaConfig, max_model_len: int | None, kv_cache_tokens: int | None, utilization: float | None
) -> None:
    if max_model_len is not None:
        check_count("max_model_len", max_model_len, 1)
    if kv_cache_tokens is not None:
        check_count("kv_cache_tokens", kv_cache_tokens, 1)
    if utilization is not None and not (is_number(utilization, 0, 1) and utilization > 0):
        raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {utilization!r}")
    if max_model_len and max_model_len > config.max_positions:
        raise ConfigError(f"max_model_len is {max_model_len}, and the model has only {config.max_positions} positions")


def plan_capacity(
    target: Llama,
    levels: SpeculationLevels,
    max_model_len: int | None,
    kv_cache_tokens: int | None,
    utilization: float | None,
) -> Capacity:
    """Fill in the settings that are None. Only a context that was not asked for is shortened to what fits."""
    length = max_model_len or target.config.max_positions
    drafter, rows = levels.drafters[0], levels.max_num_seqs
    per_row, page_bytes = pages_per_row(drafter, length), _bytes_of(lambda: Pools.create(target, drafter, num_pages=1))
    free = max(_free_bytes(target, utilization or 1) - _working_bytes(target, levels, length), 0)
    if kv_cache_tokens is None:
        pages = (
            free // page_bytes if utilization else min(rows * per_row, int(free * _SHARE_OF_FREE_MEMORY) // page_bytes)
        )
        if device_profile().is_cpu:
            pages = min(pages, rows * per_row, max(per_row, _CPU_POOL_BYTES // page_bytes))
    elif (pages := pages_for(kv_cache_tokens, PAGE_SIZE)) * page_bytes > free:
        needed = pages * page_bytes
        raise ConfigError(f"kv_cache_tokens={kv_cache_tokens} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free")

    window = _window(target, drafter, length)
    fits = length if window and window.most_pages <= pages else pages * PAGE_SIZE - slots_per_round(drafter)
    if fits < (max_model_len or 2):
        raise ConfigError(
            f"The cache has room for a context of {max(fits, 0)} tokens, not {length}. "
            "Lower max_model_len or max_num_seqs, raise kv_cache_tokens or gpu_memory_utilization, or free some memory."
        )
    if fits < length:
        _log.warning("The cache has room for %d of the model's %d tokens of context.", fits, length)
    return Capacity(min(length, fits), rows, pages, window)


def _window(target: Llama, drafter: Drafter, length: int) -> Window | None:
    if (horizon := widest([target.config.horizon, drafter.horizon(target)])) is None:
        return None
    sink_pages, ahead = pages_for(target.config.sinks, PAGE_SIZE), chunk_widths(length)[-1] + slots_per_round(drafter)
    return Window(sink_pages, horizon, sink_pages + pages_for(horizon + ahead, PAGE_SIZE) + 1)


def _bytes_of(create: Callable[[], object]) -> int:
    return size_of(jax.eval_shape(create))


def _working_bytes(target: Llama, levels: SpeculationLevels, length: int) -> int:
    """A generous estimate of what the engine needs beside its pools."""
    config, rows = target.config, levels.max_num_seqs
    logits = 4 * config.vocab_size * (_COPIES_OF_LOGITS * levels.most_nodes + 4 * rows)
    chunk = (
        min(length, chunk_widths(length)[-1])
        * (config.intermediate_size + 2 * config.hidden_size)
        * 4
        * target.dtype.itemsize
    )
    # A burst works on a copy of its rows.
    per_row = 2 * (4 * rows * length + _bytes_of(lambda: levels.drafters[0].create_memory(target, rows)))
    return max(logits, chunk) + per_row + 4 * fsm_table_cells(config.vocab_size)


def _free_bytes(target: Llama, utilization: float) -> int:
    """What is left of this share of the memory that JAX may use, on the fullest of the model's devices."""
    mesh = mesh_of(target)
    free = min(_free_on(device, utilization) for device in (mesh.local_devices if mesh else jax.local_devices()[:1]))
    if mesh and mesh.is_multi_process:  # all hosts must come to one size
        return int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
    return free


def _free_on(device: jax.Device, utilization: float) -> int:
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):
        return int(utilization * psutil.virtual_memory().available / jax.local_device_count())
    return int(utilization * stats["bytes_limit"] * _UNFRAGMENTED) - stats["bytes_in_use"]
