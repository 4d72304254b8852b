"""How long a row may grow, how many may run at once, and how large the pool is."""

import dataclasses
import logging
from collections.abc import Callable

import jax
import psutil

from specjax.decode.state import Pools, pages_per_row, slots_per_round
from specjax.engine.arena import arena_cells
from specjax.engine.fields import is_integer, is_number
from specjax.engine.gears import Gears
from specjax.errors import ConfigError
from specjax.model.llama import Llama
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_SHARE_OF_FREE_MEMORY = 0.5  # by default, the rest is for whatever else the caller runs on the device
_UNFRAGMENTED = 0.97
_COPIES_OF_LOGITS, _WIDEST_CHUNK = 5, 2048
_CPU_POOL_BYTES = 2**30  # a CPU runs few rows at once, so by default its pool grows past this only to hold one

_log = logging.getLogger("specjax")


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    pages: int  # not counting the spare one


def most_rows(max_num_seqs: int | None) -> int:
    _check_count("max_num_seqs", max_num_seqs)
    return max_num_seqs or (8 if jax.default_backend() == "cpu" else 64)


def plan_capacity(
    target: Llama, gears: Gears, max_model_len: int | None, kv_cache_tokens: int | None, utilization: float | None
) -> Capacity:
    """Fill in the settings that are None. Only a context that was not asked for is shortened to what fits."""
    _check_count("max_model_len", max_model_len)
    _check_count("kv_cache_tokens", kv_cache_tokens)
    if utilization is not None and not (is_number(utilization, 0, 1) and utilization > 0):
        raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {utilization!r}")
    length = max_model_len or target.config.max_positions
    if length > target.config.max_positions:
        raise ConfigError(f"max_model_len is {length}, and the model has only {target.config.max_positions} positions")

    drafter, rows = gears.drafters[0], gears.max_num_seqs
    per_row, page_bytes = pages_per_row(drafter, length), _bytes_of(lambda: Pools.create(target, drafter, num_pages=1))
    free = max(_free_bytes(utilization or 1) - _working_bytes(target, gears, length), 0)
    if kv_cache_tokens is None:
        pages = (
            free // page_bytes if utilization else min(rows * per_row, int(free * _SHARE_OF_FREE_MEMORY) // page_bytes)
        )
        if jax.default_backend() == "cpu":
            pages = min(pages, rows * per_row, max(per_row, _CPU_POOL_BYTES // page_bytes))
    elif (pages := pages_for(kv_cache_tokens, PAGE_SIZE)) * page_bytes > free:
        needed = pages * page_bytes
        raise ConfigError(f"kv_cache_tokens={kv_cache_tokens} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free")

    fits = pages * PAGE_SIZE - slots_per_round(drafter)
    if fits < (max_model_len or 2):
        raise ConfigError(
            f"The cache has room for a context of {max(fits, 0)} tokens, not {length}. "
            "Lower max_model_len or max_num_seqs, raise kv_cache_tokens or gpu_memory_utilization, or free some memory."
        )
    if fits < length:
        _log.warning("The cache has room for %d of the model's %d tokens of context.", fits, length)
    return Capacity(min(length, fits), rows, pages)


def _bytes_of(create: Callable[[], object]) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(jax.eval_shape(create)))


def _check_count(name: str, value: int | None) -> None:
    if value is not None and not is_integer(value, 1):
        raise ConfigError(f"{name} must be an integer of at least 1, not {value!r}")


def _working_bytes(target: Llama, gears: Gears, length: int) -> int:
    """A generous estimate of what the engine needs beside its pools."""
    config, rows = target.config, gears.max_num_seqs
    logits = 4 * config.vocab_size * (_COPIES_OF_LOGITS * gears.most_nodes + 4 * rows)
    chunk = min(length, _WIDEST_CHUNK) * (config.intermediate_size + 2 * config.hidden_size) * 4 * target.dtype.itemsize
    # A burst works on a copy of its rows.
    per_row = 2 * (4 * rows * length + _bytes_of(lambda: gears.drafters[0].create_memory(target, rows)))
    return max(logits, chunk) + per_row + 4 * arena_cells(config.vocab_size)


def _free_bytes(utilization: float) -> int:
    """What is left of this share of the memory that JAX may use."""
    stats = jax.devices()[0].memory_stats() or {}
    if not stats.get("bytes_limit"):
        return int(utilization * psutil.virtual_memory().available)
    return int(utilization * stats["bytes_limit"] * _UNFRAGMENTED) - stats["bytes_in_use"]
