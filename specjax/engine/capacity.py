"""How long a row may grow, how many may run at once, and how large the pool is."""

import dataclasses
import logging
from collections.abc import Callable

import jax
import psutil

from specjax.decode.drafter import Drafter
from specjax.decode.state import Pools, pages_per_row, slots_per_round
from specjax.engine.params import is_integer
from specjax.errors import ConfigError
from specjax.model.llama import Llama
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for activations, and for whatever else the caller runs on the device
_CPU_POOL_BYTES = 2**30  # a CPU runs few rows at once, so by default its pool grows past this only to hold one

_log = logging.getLogger("specjax")


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    pages: int  # not counting the spare one


def plan_capacity(
    target: Llama, drafter: Drafter, max_model_len: int | None, max_num_seqs: int | None, kv_cache_tokens: int | None
) -> Capacity:
    """Fill in the settings that are None. Only a context that was not asked for is shortened to what fits."""
    given = {"max_model_len": max_model_len, "max_num_seqs": max_num_seqs, "kv_cache_tokens": kv_cache_tokens}
    for name, value in given.items():
        if value is not None and not (is_integer(value) and value >= 1):
            raise ConfigError(f"{name} must be an integer of at least 1, not {value!r}")
    length = max_model_len or target.config.max_positions
    if length > target.config.max_positions:
        raise ConfigError(f"max_model_len is {length}, and the model has only {target.config.max_positions} positions")

    on_cpu = jax.default_backend() == "cpu"
    rows, per_row = max_num_seqs or (8 if on_cpu else 64), pages_per_row(drafter, length)
    page_bytes = _bytes_of(lambda: Pools.create(target, drafter, num_pages=1))
    # A burst works on a copy of its rows' memory.
    free = _free_bytes() - 2 * _bytes_of(lambda: drafter.create_memory(target, rows))
    if kv_cache_tokens is None:
        pages = min(rows * per_row, int(free * _SHARE_OF_FREE_MEMORY) // page_bytes)
        pages = min(pages, max(per_row, _CPU_POOL_BYTES // page_bytes)) if on_cpu else pages
    elif (pages := pages_for(kv_cache_tokens, PAGE_SIZE)) * page_bytes > free:
        needed = pages * page_bytes
        raise ConfigError(f"kv_cache_tokens={kv_cache_tokens} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free")

    fits = pages * PAGE_SIZE - slots_per_round(drafter)
    if fits < (max_model_len or 2):
        raise ConfigError(
            f"The cache has room for a context of {max(fits, 0)} tokens, not {length}. "
            "Lower max_model_len or max_num_seqs, raise kv_cache_tokens, or free some memory."
        )
    if fits < length:
        _log.warning("The cache has room for %d of the model's %d tokens of context.", fits, length)
    return Capacity(min(length, fits), rows, pages)


def _bytes_of(create: Callable[[], object]) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(jax.eval_shape(create)))


def _free_bytes() -> int:
    stats = jax.devices()[0].memory_stats() or {}
    return (
        stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else psutil.virtual_memory().available
    )
