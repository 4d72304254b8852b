"""The steps of a batch of searches: fork, run the target, find candidates, choose. Every beam is a row of that pass."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.cache.paged import KVCache
from specjax.decode.beam.candidates import advanced, find_candidates
from specjax.decode.beam.choice import Beams, choose
from specjax.decode.beam.state import Search
from specjax.decode.controls.grammar import Progress
from specjax.decode.rows import Rows, Status
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.state import Speculator, State
from specjax.kernels.gather import take
from specjax.paged_attention.pages import PageTable, pages_for
from specjax.pytree import Struct

MOST_STEPS = 32  # in one run


class Choices(Struct):
    """What the host builds the beams from. Each array starts with the axes `steps` and `searches`."""

    made: Bool[Array, "steps S"]
    beams: Beams
    likeliest: Logprobs  # after each of the parents

    @classmethod
    def open(cls, searches: Search) -> Self:
        one = cls(searches.is_chosen, searches.beams, searches.likeliest)
        return jax.tree.map(lambda array: jnp.zeros((1 + MOST_STEPS, *array.shape), array.dtype), one)

    def record(self, step: Int[Array, ""] | int, made: Bool[Array, " S"], searches: Search) -> Self:
        new = Choices(made, searches.beams, searches.likeliest)
        return jax.tree.map(lambda entries, entry: entries.at[step].set(entry), self, new)


class _Carry(Struct):
    searches: Search  # without what the cache has of them
    cache: KVCache
    pages: tuple[PageTable, ...]
    choices: Choices
    steps: Int[Array, ""]


def run_steps(
    speculator: Speculator,
    state: State,
    rows: Rows,
    searches: Search,
    stopped: Bool[Array, "S W K"],
    max_steps: Int[Array, ""],
) -> tuple[State, Search, Choices]:
    """`rows` has each search's own row once for each place. `stopped` is the host's answer to those that wait."""
    count = len(searches.status)
    answered = searches.is_waiting
    candidates = searches.candidates.replace(stops=searches.candidates.stops | stopped)
    searches = _choose(searches.replace(candidates=candidates, is_waiting=jnp.zeros_like(answered)), rows, answered)
    choices = Choices.open(searches).record(0, answered, searches)

    def unfinished(carry: _Carry) -> Bool[Array, ""]:
        return (carry.steps < jnp.minimum(max_steps, MOST_STEPS)) & carry.searches.can_step.any()

    tables = _as_rows(searches.tables)
    pages = tuple(old.replace(table=table) for old, table in zip(state.pages, tables, strict=True))
    slots = None if state.states is None else _as_rows(searches.slots)
    start = _Carry(searches, state.cache.replace(tables=(), slots=slots), pages, choices, jnp.int32(0))
    last = lax.while_loop(unfinished, lambda carry: _step(speculator, rows, carry), start)

    cached = jnp.repeat(last.searches.cached, len(rows.lengths) // count)
    pages = _slide(last.pages, state, cached)
    searches = last.searches.replace(tables=_by_search(tuple(each.table for each in pages), count))
    if last.cache.slots is not None:
        searches = searches.replace(slots=_by_search(last.cache.slots, count))
    pages = tuple(new.replace(table=old.table) for old, new in zip(state.pages, pages, strict=True))
    return state.replace(pages=pages, pools=last.cache.pools, states=last.cache.states), searches, last.choices


def _step(speculator: Speculator, prompts: Rows, carry: _Carry) -> _Carry:
    searches = carry.searches
    count, places = searches.slots.shape
    stepping = searches.can_step
    live = (stepping[:, None] & (jnp.arange(places) < searches.settings.width[:, None])).ravel()
    parents = jnp.where(stepping[:, None], searches.beams.running.parents, jnp.arange(places))
    searches = _follow(searches, prompts, speculator, stepping)
    rows = _rows(searches, prompts).mark(~live, Status.EMPTY)

    with jax.named_scope("fork"):
        cache = carry.cache.replace(tables=tuple(each.table for each in carry.pages))
        cache = cache.fork(
            (parents + places * jnp.arange(count)[:, None]).ravel(), rows.cached, carry.pages[0].page_size
        )
        pages = []
        for old, table in zip(carry.pages, cache.tables, strict=True):
            grown, granted = old.rearranged(table).reserve(jnp.where(live, rows.cached + 1, 0), rows.priorities)
            searches = _fail(searches, ~granted, Status.OUT_OF_PAGES)
            pages.append(grown)

    cache = cache.replace(tables=tuple(each.table for each in pages))
    writing = cache.extend(speculator.backend, prefix=rows.cached * live, live=live.astype(jnp.int32), mask=1)
    final, _, written = speculator.target(rows.window(rows.cached, 1), rows.cached[:, None], writing)
    logits = speculator.target.logits(final, speculator.backend)
    searches = searches.replace(cached=searches.cached + stepping)

    assert speculator.fsm_table is not None
    found = find_candidates(logits, rows, speculator.fsm_table, searches.candidates.tokens.shape[-1])
    candidates, likeliest, is_sound = _by_search(found, count)
    is_due = stepping & (searches.cached == searches.length)
    competing = is_due[:, None] & jnp.isfinite(searches.beams.running.scores) & ~searches.beams.done
    searches = _fail(searches, competing & ~is_sound, Status.NON_FINITE)
    is_due &= searches.status == Status.RUNNING
    searches = searches.replace(
        candidates=_where(is_due, candidates, searches.candidates),
        likeliest=_where(is_due, likeliest, searches.likeliest),
        is_waiting=searches.is_waiting | (is_due & searches.asks_host),
    )
    is_due &= ~searches.asks_host
    searches = _choose(searches, prompts, is_due)
    cache = cache.replace(pools=written.pools, states=written.states, tables=())
    return _Carry(
        searches, cache, tuple(pages), carry.choices.record(carry.steps + 1, is_due, searches), carry.steps + 1
    )


def _choose(searches: Search, prompts: Rows, which: Bool[Array, " S"]) -> Search:
    length = searches.length - _by_search(prompts.prompt_lengths, len(which))[:, 0] + 1
    beams = jax.vmap(choose)(searches.beams, searches.candidates, length, searches.settings)
    return searches.replace(beams=_where(which, beams, searches.beams), is_chosen=searches.is_chosen | which)


def _follow(searches: Search, prompts: Rows, speculator: Speculator, stepping: Bool[Array, " S"]) -> Search:
    """Give each beam that was chosen its parent's tokens and its own. The cache must follow at the same step."""
    fsm_table = speculator.fsm_table
    assert fsm_table is not None
    running = searches.beams.running
    place = jnp.arange(running.parents.shape[1])
    growing = stepping & searches.is_chosen
    parents = jnp.where(growing[:, None], running.parents, place)
    tokens, progress = jax.tree.map(lambda array: take(array, parents), (searches.tokens, searches.progress))

    def advance() -> Progress:
        rows = _rows(searches.replace(tokens=tokens, progress=progress), prompts)
        return _where(growing, _by_search(advanced(rows, running.tokens.ravel(), fsm_table), len(growing)), progress)

    assert prompts.controls is not None
    is_new = growing[:, None, None] & (jnp.arange(tokens.shape[-1]) == searches.length[:, None, None])
    return searches.replace(
        tokens=jnp.where(is_new, running.tokens[..., None], tokens),
        length=searches.length + growing,
        progress=lax.cond(prompts.controls.used.any(), advance, lambda: progress),
        beams=searches.beams.replace(
            running=running.replace(parents=jnp.where(stepping[:, None], place, running.parents))
        ),
        is_chosen=searches.is_chosen & ~stepping,
    )


def _rows(searches: Search, prompts: Rows) -> Rows:
    controls = prompts.controls
    assert controls and controls.grammar
    places = searches.slots.shape[1]
    return prompts.replace(
        tokens=_as_rows(searches.tokens),
        lengths=jnp.repeat(searches.length, places),
        cached=jnp.repeat(searches.cached, places),
        controls=controls.replace(grammar=controls.grammar.replace(progress=_as_rows(searches.progress))),
    )


def _slide(tables: tuple[PageTable, ...], state: State, cached: Int[Array, " B"]) -> tuple[PageTable, ...]:
    """Let go of the pages that a window has left behind. That also frees those of the beams that were dropped."""
    slid = []
    for pages, window in zip(tables, state.layout.windows, strict=True):
        column = jnp.arange(pages.table.shape[1])
        behind = jnp.zeros(pages.table.shape, bool)
        if window is not None:
            is_past_sinks = column >= pages_for(window.sinks, pages.page_size)
            behind = is_past_sinks & (column < (cached[:, None] - window.horizon) // pages.page_size)
        slid.append(pages.release(behind))
    return tuple(slid)


def _fail(searches: Search, beams: Bool[Array, "..."], status: Status) -> Search:
    failed = beams.reshape(len(searches.status), -1).any(axis=1)
    return searches.replace(status=jnp.where(failed, status.value, searches.status))


def _where[T](which: Bool[Array, " S"], new: T, old: T) -> T:
    return jax.tree.map(lambda new, old: jnp.where(which.reshape(-1, *[1] * (new.ndim - 1)), new, old), new, old)


def _as_rows[T](stacked: T) -> T:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), stacked)


def _by_search[T](rows: T, count: int) -> T:
    return jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), rows)
