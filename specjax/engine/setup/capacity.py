"""How long a row may grow, how many may run at once, and how large the pools are."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from specjax.cache.layout import CacheLayout, RecurrentGroup
from specjax.decode.drafting.drafter import Drafter, has_pool
from specjax.decode.state import Pools, pages_per_row, slots_per_round
from specjax.engine.executor.speculation_levels import SpeculationLevels
from specjax.engine.params.fields import check_count, is_integer, is_number
from specjax.engine.params.limits import MAX_NUM_SEQS
from specjax.engine.scheduler.buffer_allocator import fsm_table_cells
from specjax.errors import ConfigError
from specjax.kernels.device import device_profile
from specjax.model.config import ModelConfig
from specjax.model.parallel.mesh import mesh_of
from specjax.model.parallel.pipeline import stages_of
from specjax.model.streaming import bytes_in_flight
from specjax.model.target import Target
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.pytree import size_of

_SHARE_OF_FREE_MEMORY = 0.5  # by default, the rest is for whatever else the caller runs on the device
_LEAST_SHARE_FOR_WINDOWS = 0.25  # of the cache, so that the longest context does not crowd out every other row
_SHARE_FOR_SNAPSHOTS = 0.125  # of the free memory
_SHARE_FOR_SOURCES = 0.33  # likewise
_SNAPSHOTS_PER_ROW = 4
_LEAST_SNAPSHOTS = 4
_UNFRAGMENTED = 0.97
_COPIES_OF_LOGITS = 5
_CPU_POOL_BYTES = 2**30  # a CPU runs few rows at once, so by default its pool grows past this only to hold one

_log = logging.getLogger("specjax")


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    layout: CacheLayout
    pages: tuple[int, ...]  # of each table, not counting the spare one
    most_pages: tuple[int, ...]  # that a row holds in each table while it is prefilled
    snapshots: int = 0  # of a recurrent state, that the prefix cache can hold

    @property
    def state_slots(self) -> int:
        """One for each row, then one for scoring, then the snapshots."""
        return self.max_num_seqs + 1 + self.snapshots


@dataclasses.dataclass(frozen=True)
class _Table:
    page_bytes: int
    per_row: int  # the most pages that a row holds at a time


def chunk_widths(max_model_len: int, config: ModelConfig | None = None) -> tuple[int, ...]:
    """The sizes of prefill's programs. A prompt that attends both ways has to fit in one."""
    first, *wider = device_profile().prefill_widths
    widths = first, *(width for width in wider if width <= 2 * max_model_len)
    if config and config.infilling and widths[-1] < max_model_len:
        return *widths, first * pages_for(max_model_len, first)
    return widths


def most_rows(max_num_seqs: int | None) -> int:
    if max_num_seqs is not None and not is_integer(max_num_seqs, 1, MAX_NUM_SEQS):
        raise ConfigError(f"max_num_seqs must be an integer from 1 to {MAX_NUM_SEQS}, not {max_num_seqs!r}")
    return max_num_seqs or device_profile().max_num_seqs


def check_capacity_settings(
    config: ModelConfig, max_model_len: int | None, kv_cache_tokens: int | None, utilization: float | None
) -> None:
    if max_model_len is not None:
        check_count("max_model_len", max_model_len, 1)
    if kv_cache_tokens is not None:
        check_count("kv_cache_tokens", kv_cache_tokens, 1)
    if utilization is not None and not (is_number(utilization, 0, 1) and utilization > 0):
        raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {utilization!r}")
    if max_model_len and max_model_len > config.longest_context:
        raise ConfigError(
            f"max_model_len is {max_model_len}, and the model has only {config.longest_context} positions"
        )


def plan_capacity(
    target: Target,
    levels: SpeculationLevels,
    max_model_len: int | None,
    kv_cache_tokens: int | None,
    utilization: float | None,
    reserved: int = 0,
) -> Capacity:
    """Fill in the settings that are None. Only a context that was not asked for is shortened to what fits.

    The `reserved` bytes are left free.
    """
    length = max_model_len or target.config.max_positions
    drafter = levels.drafters[0]
    rows = levels.max_num_seqs
    layout = CacheLayout.sliding(
        target.cache_specs(), drafter.horizon(target), drafter_has_pool=has_pool(drafter, target)
    ).in_stages(stages_of(target))
    tables = _tables(target, drafter, layout, length)
    free = max(_free_bytes(target, utilization or 1) - _working_bytes(target, levels, length) - reserved, 0)
    snapshots = 0
    if state_bytes := _bytes_of(lambda: layout.create_states(1)):
        affordable = int(free * _SHARE_FOR_SNAPSHOTS) // state_bytes
        snapshots = max(min(affordable, _SNAPSHOTS_PER_ROW * rows), _LEAST_SNAPSHOTS)
        needed = (rows + 1 + snapshots) * state_bytes
        if needed > free:
            raise ConfigError(
                f"The recurrent state of {rows} rows needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free. "
                "Lower max_num_seqs."
            )
        free -= needed
    if kv_cache_tokens is None:
        budget = free if utilization else int(free * _SHARE_OF_FREE_MEMORY)
        if device_profile().is_cpu:
            budget = min(budget, max(_bytes(tables, [table.per_row for table in tables]), _CPU_POOL_BYTES))
        pages = _divide(budget, tables, rows, whole_row_first=max_model_len is not None)
        if device_profile().is_cpu or not utilization or not layout.groups:
            pages[0] = min(pages[0], rows * pages_per_row(drafter, length))
    else:
        asked = pages_for(kv_cache_tokens, PAGE_SIZE)
        pages = [asked, *(min(asked, rows * table.per_row) for table in tables[1:])]
        needed = _bytes(tables, pages)
        if needed > free:
            raise ConfigError(
                f"kv_cache_tokens={kv_cache_tokens} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free"
            )

    short = [count for count, table in zip(pages, tables, strict=True) if count < table.per_row]
    fits = min(short) * PAGE_SIZE - slots_per_round(drafter) if short else length
    if fits < (max_model_len or 2):
        raise ConfigError(
            f"The cache has room for a context of {max(fits, 0)} tokens, not {length}. "
            "Lower max_model_len or max_num_seqs, raise kv_cache_tokens or gpu_memory_utilization, or free some memory."
        )
    if fits < length:
        _log.warning("The cache has room for %d of the model's %d tokens of context.", fits, length)
    most_pages = tuple(table.per_row for table in tables)
    return Capacity(min(length, fits), rows, layout, tuple(pages), most_pages, snapshots)


def source_cache_pages(readers: Sequence[Target], tokens: int | None, longest: int, rows: int) -> int:
    """Of the pools for cross-attention. By default every row can have the `longest` source, if there is room."""
    one_source = pages_for(longest, PAGE_SIZE)
    page_bytes = _bytes_of(lambda: [reader.create_pool(1, PAGE_SIZE) for reader in readers])
    free = _free_bytes(readers[0], 1)
    budget = min(int(free * _SHARE_FOR_SOURCES), _CPU_POOL_BYTES if device_profile().is_cpu else free)
    pages = (
        max(min(budget // page_bytes, rows * one_source), one_source)
        if tokens is None
        else pages_for(tokens, PAGE_SIZE)
    )
    if pages < one_source:
        raise ConfigError(f"encoder_cache_tokens is {tokens}, and one input of the encoder may have {longest} tokens")
    if pages * page_bytes > free:
        raise ConfigError(
            f"{pages * PAGE_SIZE} tokens of the encoder need {pages * page_bytes / 1e9:.1f} GB; {free / 1e9:.1f} GB is "
            "free. Lower encoder_cache_tokens or max_model_len."
        )
    return pages


def _tables(target: Target, drafter: Drafter, layout: CacheLayout, length: int) -> list[_Table]:
    whole_row = pages_per_row(drafter, length)
    ahead = chunk_widths(length)[-1] + slots_per_round(drafter)
    tables = []
    for index, window in enumerate(layout.windows):
        one_page = tuple(int(table == index) for table in range(len(layout.windows)))
        page_bytes = _bytes_of(functools.partial(Pools.laid_out, target, drafter, layout, one_page))
        per_row = whole_row if window is None else min(whole_row, window.most_pages(ahead, PAGE_SIZE))
        tables.append(_Table(max(page_bytes, 1), per_row))
    return tables


def _divide(budget: int, tables: list[_Table], rows: int, *, whole_row_first: bool) -> list[int]:
    """The pages of each table. Short rows need as many of both, and a long one needs mostly the first's."""
    if len(tables) == 1:
        return [budget // tables[0].page_bytes]
    full, windowed = tables
    equal = budget // (full.page_bytes + windowed.page_bytes)
    beside_whole_row = (budget - full.per_row * full.page_bytes) // windowed.page_bytes
    least = windowed.per_row
    if not whole_row_first:
        least = max(least, int(budget * _LEAST_SHARE_FOR_WINDOWS) // windowed.page_bytes)
    count = min(max(beside_whole_row, least), equal, rows * windowed.per_row)
    return [(budget - count * windowed.page_bytes) // full.page_bytes, count]


def _bytes(tables: list[_Table], pages: list[int]) -> int:
    return sum(table.page_bytes * count for table, count in zip(tables, pages, strict=True))


def _bytes_of(create: Callable[[], object]) -> int:
    return size_of(jax.eval_shape(create))


def _working_bytes(target: Target, levels: SpeculationLevels, length: int) -> int:
    """A generous estimate of what the engine needs beside its pools."""
    config, rows = target.config, levels.max_num_seqs
    logits = 4 * config.vocab_size * (_COPIES_OF_LOGITS * levels.most_nodes + 4 * rows)
    width = config.intermediate_size + 2 * config.hidden_size
    if experts := getattr(config, "experts", None):
        width = max(width, experts.top_k * (experts.width + 2 * config.hidden_size))
    chunk = min(length, chunk_widths(length, config)[-1]) * width * 4 * target.dtype.itemsize
    # A burst works on a copy of its rows.
    per_row = 2 * (4 * rows * length + _bytes_of(lambda: levels.drafters[0].create_memory(target, rows)))
    in_a_pass = max(logits, chunk) + _replay_bytes(target, levels) + bytes_in_flight(target)
    return in_a_pass + per_row + 4 * fsm_table_cells(config.vocab_size)


def _replay_bytes(target: Target, levels: SpeculationLevels) -> int:
    """For recurrent layers: each node's record in all of them, and in one, a state for each node on the way down."""
    group = RecurrentGroup.among(target.cache_specs())
    if group is None:
        return 0
    spec = group.spec
    state = 4 * spec.heads * spec.key_dim * spec.value_dim
    records = 2 * 4 * spec.channels * stages_of(target).depth(group.layers)
    states = min(levels.most_nodes, levels.max_num_seqs * (levels.drafters[0].depth + 1)) + 2 * levels.max_num_seqs
    return levels.most_nodes * records + states * state


def _free_bytes(target: Target, utilization: float) -> int:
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
