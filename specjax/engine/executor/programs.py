"""The few programs that change the engine's state. Each gathers the slots that it works on, and puts them back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.cache.recurrent import StatePool
from specjax.decode import paused
from specjax.decode.controls.grammar import FsmTable
from specjax.decode.loop import StopLoss, run_rounds
from specjax.decode.prefill import prefill_chunk
from specjax.decode.rescore import rescore
from specjax.decode.rows import Rows, Status
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.state import Pools, State
from specjax.decode.token_log import TokenLog
from specjax.engine.executor.dispatch import Flat, program
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.executor.transfer import Report
from specjax.engine.setup.capacity import Capacity
from specjax.paged_attention.pages import PAGE_SIZE, SPARE_PAGE, PageTable
from specjax.pytree import from_words

type Slot = Int[Array, " 1"]
type CachedPages = Int[Array, " handles"]  # the page at each handle of the prefix cache

_BURST_TOKENS = 256


def most_rounds(depth: int) -> int:
    """In a burst with trees this deep."""
    return min(_BURST_TOKENS // (depth + 1), paused.MAX_PAUSED_ROUNDS)


@program("capacity", "cells", donate=())
def create(
    flat: Flat, blank: dict[str, Any], capacity: Capacity, cells: int
) -> tuple[State, list[CachedPages], FsmTable]:
    speculator = flat.whole()
    rows = Rows.create(**jax.tree.map(lambda x: jnp.repeat(x, capacity.max_num_seqs, axis=0), blank))
    with_spare = tuple(pages + 1 for pages in capacity.pages)
    pools = Pools.laid_out(
        speculator.target, speculator.drafter, capacity.layout, with_spare, slots=capacity.state_slots
    )
    cached_pages = [jnp.full(pages, SPARE_PAGE, jnp.int32) for pages in with_spare]
    return State.create(speculator, rows, pools), cached_pages, jnp.zeros(cells, jnp.int32)


@program("request_encoder")
def admit(
    flat: Flat,
    state: State,
    cached_pages: list[CachedPages],
    slot: Slot,
    words: Int[Array, " n"],
    handles: Int[Array, "tables P"],
    request_encoder: RequestEncoder,
) -> State:
    """Begin a row with the pages at these handles cached already."""
    speculator = flat.whole()
    part = state.select(slot)
    row = from_words(words, request_encoder.blank())
    pages = tuple(table.share(cached_pages[index][handles[index]][None]) for index, table in enumerate(part.pages))
    cached = PAGE_SIZE * pages[0].columns_reached()
    rows = Rows.create(**row).replace(cached=cached, drafter_cached=cached * (not speculator.drafter.replays_prefixes))
    memory = part.memory.replace(rows=speculator.drafter.create_memory(speculator.target, 1))
    return state.merge(slot, part.replace(rows=rows, pages=pages, memory=memory))


@program("width")
def prefill(
    flat: Flat, state: State, slots: Int[Array, " n"], until: Int[Array, " n"], width: int
) -> tuple[State, Array]:
    """The second result is only there to be waited for, as the next program takes the state."""
    part = _select(state, slots)
    part = prefill_chunk(flat.for_rows(part.rows, in_prompt=True), part, width, until)
    return state.merge(slots, part), part.rows.status


@program()
def catch_up(flat: Flat, state: State, slot: Slot) -> tuple[State, Array]:
    part = state.select(slot)
    part = paused.catch_up(flat.for_rows(part.rows), part)
    return state.merge(slot, part), part.rows.status


@program("is_paused")
def burst(
    flat: Flat, state: State, fsm_table: FsmTable, plan: Float[Array, " 3+n"], is_paused: bool
) -> tuple[State, Report, Logprobs | None]:
    """`plan` is the most rounds, the price and the allowance of a `StopLoss`, and then the slots."""
    rounds = plan[0].astype(jnp.int32)
    slots = plan[3:].astype(jnp.int32)
    part = _select(state, slots)
    speculator, before = flat.for_rows(part.rows).replace(fsm_table=fsm_table), part.rows
    depth = 0 if is_paused else speculator.drafter.depth
    width = most_rounds(depth) * (depth + 1)
    part = part.replace(token_log=TokenLog.open(before, width))
    if is_paused:
        part = paused.run_paused(speculator, part, rounds)
    else:
        part = run_rounds(speculator, part, rounds, StopLoss(plan[1], plan[2]))

    rows, token_log = part.rows, part.token_log
    assert token_log is not None
    report = Report(
        jnp.stack([rows.status, rows.lengths - before.lengths, rows.drafter_cached], axis=1),
        jnp.concatenate([rows.window(before.lengths, width)[..., None], token_log.origins], axis=-1),
    )
    return state.merge(slots, part.replace(token_log=None)), report, token_log.logprobs


@program("width", "top")
def score(
    flat: Flat, state: State, slot: Slot, start: Int[Array, " 1"], width: int, top: int
) -> tuple[State, tuple[Logits, Logprobs]]:
    """The recurrent state that scoring builds is in the slot after the rows' own."""
    part = state.select(slot)
    if part.slots is not None:
        part = part.replace(slots=jnp.full_like(part.slots, len(state.rows.status)))
    states, scores = rescore(flat.for_rows(part.rows, in_prompt=True), part, start, width, top)
    return state.replace(states=states), jax.tree.map(lambda x: x[0], scores)


@functools.partial(jax.jit, donate_argnames="states")
def copy_state(states: StatePool, slots: Int[Array, " 2"]) -> StatePool:
    """From the first slot to the second."""
    return states.copy(slots[0], slots[1])


@functools.partial(jax.jit, donate_argnames=("pages", "cached_pages"))
def cache_pages(
    pages: PageTable, cached_pages: CachedPages, slot: Slot, handles: Int[Array, " P"]
) -> tuple[PageTable, CachedPages]:
    """Keep a row's pages at these handles, which are 0 for those that are not to be kept."""
    kept = jnp.where(handles > 0, pages.table[slot[0]], SPARE_PAGE)
    return pages.replace(allocator=pages.allocator.retain(kept)), cached_pages.at[handles].set(kept)


@functools.partial(jax.jit, donate_argnames="pages")
def release(
    pages: PageTable, cached_pages: CachedPages, spans: Int[Array, "B 2"], handles: Bool[Array, " handles"]
) -> PageTable:
    """Let go of each slot's pages from one column up to another, and of the pages at these handles."""
    columns = jnp.arange(pages.table.shape[1])
    pages = pages.release((columns >= spans[:, :1]) & (columns < spans[:, 1:]))
    return pages.replace(allocator=pages.allocator.release(jnp.where(handles, cached_pages, SPARE_PAGE)))


@functools.partial(jax.jit, donate_argnames="fsm_table")
def write_fsm_table(fsm_table: FsmTable, start: Int[Array, ""], block: Int[Array, " cells"]) -> FsmTable:
    return jax.lax.dynamic_update_slice(fsm_table, block, (start,))


def _select(state: State, slots: Int[Array, " n"]) -> State:
    """A slot past the last is padding: an empty row, which `merge` drops."""
    part = state.select(slots)
    return part.replace(rows=part.rows.mark(slots >= len(state.rows.status), Status.EMPTY))
