"""The few programs that change the engine's state. Each gathers the slots that it works on, and puts them back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.decode import paused as rest
from specjax.decode.controls.grammar import Arena
from specjax.decode.loop import run_rounds
from specjax.decode.prefill import prefill_chunk
from specjax.decode.rescore import rescore
from specjax.decode.rows import Rows, Status
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.state import Pools, State
from specjax.decode.token_log import Journal
from specjax.engine.executor.dispatch import Flat, program
from specjax.engine.executor.request_encoder import RowFormat
from specjax.engine.executor.transfer import from_words
from specjax.engine.setup.capacity import Capacity
from specjax.paged_attention.pages import PAGE_SIZE, SPARE_PAGE, PageTable
from specjax.pytree import Struct

type Slot = Int[Array, " 1"]
type Shelf = Int[Array, " places"]  # the page at each place of the prefix cache

_BURST_TOKENS = 256


class Report(Struct):
    """What a burst did to each of its rows. It is two arrays, as each costs a transfer."""

    rows: Int[Array, "n 3"]  # status, tokens emitted, and the drafter's length
    tokens: Int[Array, "n W 4"]  # the id, then `Journal.origins`


def most_rounds(depth: int) -> int:
    """In a burst with trees this deep."""
    return min(_BURST_TOKENS // (depth + 1), rest.MAX_RESTING_ROUNDS)


@program("capacity", "cells", donate=())
def create(flat: Flat, blank: dict[str, Any], capacity: Capacity, cells: int) -> tuple[State, Shelf, Arena]:
    decoder = flat.whole()
    rows = Rows.create(**jax.tree.map(lambda x: jnp.repeat(x, capacity.max_num_seqs, axis=0), blank))
    state = State.create(decoder, rows, Pools.create(decoder.target, decoder.drafter, capacity.pages + 1))
    return state, jnp.full(capacity.pages + 1, SPARE_PAGE, jnp.int32), jnp.zeros(cells, jnp.int32)


@program("row_format")
def admit(
    flat: Flat,
    state: State,
    shelf: Shelf,
    slot: Slot,
    words: Int[Array, " n"],
    places: Int[Array, " P"],
    row_format: RowFormat,
) -> State:
    """Begin a row with the pages at these places cached already."""
    decoder, part, row = flat.whole(), state.select(slot), from_words(words, row_format.blank())
    pages = part.pages.share(shelf[places][None])
    cached = PAGE_SIZE * jnp.sum(pages.table != SPARE_PAGE, axis=1)
    rows = Rows.create(**row).replace(cached=cached, drafter_cached=cached * (not decoder.drafter.replays_prefixes))
    memory = part.memory.replace(rows=decoder.drafter.create_memory(decoder.target, 1))
    return state.merge(slot, part.replace(rows=rows, pages=pages, memory=memory))


@program("width")
def prefill(flat: Flat, state: State, slots: Int[Array, " n"], width: int) -> tuple[State, Array]:
    """The second result is only there to be waited for, as the next program takes the state."""
    part = _select(state, slots)
    part = prefill_chunk(flat.whole(part.rows.adapter), part, width)
    return state.merge(slots, part), part.rows.status


@program()
def catch_up(flat: Flat, state: State, slot: Slot) -> tuple[State, Array]:
    part = state.select(slot)
    part = rest.catch_up(flat.whole(part.rows.adapter), part)
    return state.merge(slot, part), part.rows.status


@program("resting")
def burst(
    flat: Flat, state: State, arena: Arena, plan: Int[Array, " 1+n"], resting: bool
) -> tuple[State, Report, Logprobs | None]:
    """`plan` is the most rounds, then the slots."""
    slots = plan[1:]
    part = _select(state, slots)
    decoder, before = flat.whole(part.rows.adapter).replace(arena=arena), part.rows
    depth = 0 if resting else decoder.drafter.depth
    width = most_rounds(depth) * (depth + 1)
    part = part.replace(journal=Journal.open(before, width))
    part = (rest.run_resting if resting else run_rounds)(decoder, part, plan[0])

    rows, journal = part.rows, part.journal
    assert journal is not None
    report = Report(
        jnp.stack([rows.status, rows.lengths - before.lengths, rows.drafter_cached], axis=1),
        jnp.concatenate([rows.window(before.lengths, width)[..., None], journal.origins], axis=-1),
    )
    return state.merge(slots, part.replace(journal=None)), report, journal.logprobs


@program("width", "top", donate=())
def score(
    flat: Flat, state: State, slot: Slot, start: Int[Array, " 1"], width: int, top: int
) -> tuple[Logits, Logprobs]:
    part = state.select(slot)
    return jax.tree.map(lambda x: x[0], rescore(flat.whole(part.rows.adapter), part, start, width, top))


@functools.partial(jax.jit, donate_argnames=("pages", "shelf"))
def shelve(pages: PageTable, shelf: Shelf, slot: Slot, places: Int[Array, " P"]) -> tuple[PageTable, Shelf]:
    """Keep a row's pages at these places, which are 0 for those that are not to be kept."""
    kept = jnp.where(places > 0, pages.table[slot[0]], SPARE_PAGE)
    return pages.replace(allocator=pages.allocator.retain(kept)), shelf.at[places].set(kept)


@functools.partial(jax.jit, donate_argnames="pages")
def release(pages: PageTable, shelf: Shelf, spans: Int[Array, "B 2"], places: Bool[Array, " places"]) -> PageTable:
    """Let go of each slot's pages from one column up to another, and of the pages at these places."""
    columns = jnp.arange(pages.table.shape[1])
    pages = pages.release((columns >= spans[:, :1]) & (columns < spans[:, 1:]))
    return pages.replace(allocator=pages.allocator.release(jnp.where(places, shelf, SPARE_PAGE)))


@functools.partial(jax.jit, donate_argnames="arena")
def write_arena(arena: Arena, start: Int[Array, ""], block: Int[Array, " cells"]) -> Arena:
    return jax.lax.dynamic_update_slice(arena, block, (start,))


def _select(state: State, slots: Int[Array, " n"]) -> State:
    """A slot past the last is padding: an empty row, which `merge` drops."""
    part = state.select(slots)
    return part.replace(rows=part.rows.mark(slots >= len(state.rows.status), Status.EMPTY))
