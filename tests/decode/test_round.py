"""Stops inside a run, the edges of the cache, and drafters that rest."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import DraftModel, NGram, Sampling, StaticTree, Status, create_pools, pad_prompts
from specjax.decode.generation import begin
from specjax.decode.paused import catch_up, run_paused
from specjax.decode.stepper import jit_prefill, jit_round, rounds_from
from tests.decode.reference import logits_of
from tests.tiny_models import tiny_model

BATCH, WIDTH, TOKENS, PAGE = 4, 24, 16, 4
TARGET = tiny_model()
# The second choices put gaps in the accepted path, so that every commit moves something.
SELF = DraftModel(StaticTree([[0], [1], [0, 0], [0, 1], [0, 0, 0], [0, 0, 0, 0]]), TARGET)
PROMPTS = [[5, 9, 2], [7], list(range(17)), [30, 31] * 4]
jit_begin = jax.jit(begin, static_argnames="max_tokens")


def start(prompts=PROMPTS, temperature=1.0, seed=range(BATCH), drafter=SELF):
    pools = create_pools(TARGET, drafter, batch=BATCH, max_length=WIDTH + TOKENS, page_size=PAGE)
    sampling = Sampling.create(BATCH, temperature=temperature, seed=np.array(seed))
    options = {"drafter": drafter, "sampling": sampling, "stop_tokens": np.full((BATCH, 2), -1)}
    pools = jax.tree.map(lambda data: jnp.full_like(data, jnp.nan), pools)
    return jit_begin(TARGET, *pad_prompts(prompts, WIDTH), max_tokens=TOKENS, pools=pools, **options)


def finish(speculator, state):
    state = jit_prefill(speculator, state)
    for state, _ in rounds_from(speculator, state):  # noqa: B020
        holders = np.bincount(np.ravel(state.pages[0].table), minlength=state.pages[0].num_pages)
        assert (holders[1:] <= np.asarray(state.pages[0].allocator.references)[1:]).all() and holders[1:].max() == 1
    return state


def outputs(state, prompts=PROMPTS):
    rows = jax.device_get(state.rows)
    return [rows.tokens[row, len(prompt) : rows.lengths[row]].tolist() for row, prompt in enumerate(prompts)]


def with_rows(state, **changes):
    return state.replace(rows=state.rows.replace(**{name: jnp.array(value) for name, value in changes.items()}))


def test_greedy_ids_are_the_argmax_of_one_pass_with_no_cache():
    state = finish(*start(temperature=0))
    best = np.argmax(logits_of(TARGET, state.rows.tokens), axis=-1)
    assert outputs(state) == [best[row, len(p) - 1 : len(p) - 1 + TOKENS].tolist() for row, p in enumerate(PROMPTS)]
    holders = np.bincount(np.ravel(state.pages[0].table), minlength=state.pages[0].num_pages)
    assert state.pages[0].allocator.references[1:].tolist() == holders[1:].tolist()


def test_a_target_drafting_for_itself_at_temperature_one_has_all_accepted():
    counts = finish(*start()).rows.counts
    assert counts.run_lengths[:, :5].tolist() == [[1, 0, 0, 0, 3]] * BATCH


def test_a_stop_at_every_offset_against_every_limit():
    prompts, seed = [PROMPTS[0]] * BATCH, [0] * BATCH
    speculator, fresh = start(prompts, temperature=30, seed=seed)
    whole = outputs(finish(speculator, fresh), prompts)[0]
    offsets = [offset for offset in range(11) if whole.index(whole[offset]) == offset]
    assert {offset % 5 for offset in offsets} == set(range(5))

    for group in itertools.batched(itertools.product(offsets, range(1, 13)), BATCH):
        stops, limits = [[-1, whole[offset]] for offset, _ in group], [3 + limit for _, limit in group]
        state = finish(speculator, with_rows(fresh, stop_tokens=stops, limits=limits))
        for row, (offset, limit) in enumerate(group):
            count = min(offset + 1, limit)
            assert outputs(state, prompts)[row] == whole[:count]
            assert state.rows.status[row] == (Status.STOP if offset < limit else Status.LENGTH)
            assert state.rows.counts.rounds[row] == -(-count // 5)
            assert state.rows.counts.accepted[row] == count - count // 5


def test_a_row_that_has_stopped_is_left_alone_while_its_neighbours_run():
    speculator, state = start()
    state, _ = jit_round(speculator, jit_prefill(speculator, with_rows(state, limits=[4, 17, 33, 24])))
    assert state.rows.status[0] == Status.LENGTH
    pages, after = np.trim_zeros(np.asarray(state.pages[0].table[0])), finish(speculator, state)
    for old, new in ((state.pools[0], after.pools[0]), (state.memory.pool, after.memory.pool)):
        np.testing.assert_array_equal(old.data[:, pages], new.data[:, pages])


def test_rows_out_of_pages_write_nothing_and_resume_oldest_first():
    speculator, state = start()
    expected = outputs(finish(speculator, state))
    held = jnp.arange(12, state.pages[0].num_pages)
    state = state.replace(pages=(state.pages[0].replace(allocator=state.pages[0].allocator.retain(held)),))

    state = finish(speculator, with_rows(state, priorities=[3, 0, 2, 1]))
    assert Status.OUT_OF_PAGES in state.rows.status.tolist()
    assert max(range(BATCH), key=lambda row: len(outputs(state)[row])) == 1
    pages = state.pages[0].replace(allocator=state.pages[0].allocator.release(held))
    rows, waiting = state.rows, state.rows.status == Status.OUT_OF_PAGES
    rows = rows.mark(waiting, Status.PREFILLING).mark(
        waiting & (rows.cached > 0) & (rows.cached == rows.lengths - 1), Status.RUNNING
    )
    assert outputs(finish(speculator, state.replace(pages=(pages,), rows=rows))) == expected


def test_a_drafter_that_rested_catches_up_and_drafts_as_well_as_ever():
    speculator, state = start()
    expected = outputs(finish(speculator, state))
    state = jax.jit(run_paused)(speculator, jit_prefill(speculator, state), 6)
    assert (state.rows.cached - state.rows.drafter_cached).tolist() == [6] * BATCH
    state = finish(speculator, jax.jit(catch_up)(speculator, state))
    assert outputs(state) == expected
    assert state.rows.counts.run_lengths[:, :5].tolist() == [[6, 0, 0, 0, 2]] * BATCH


class Listener(NGram):
    """Keeps every state that it is handed, by position."""

    taps = (1, -1)

    def create_memory(self, target, batch):
        return jnp.zeros((batch, WIDTH + TOKENS, 2, target.config.hidden_size))

    def prefill(self, context, memory, chunk):
        width = chunk.states.shape[1]
        places = jnp.where(jnp.arange(width) < chunk.count[:, None], chunk.positions(width), WIDTH + TOKENS)
        return memory.replace(rows=memory.rows.at[jnp.arange(BATCH)[:, None], places].set(chunk.states, mode="drop"))


def test_a_drafter_that_reads_states_misses_none_while_it_rests():
    speculator, state = start(drafter=Listener())
    state = jax.jit(run_paused)(speculator, jit_prefill(speculator, state), 9)
    logits = logits_of(TARGET, state.rows.tokens)
    for row, cached in enumerate(state.rows.cached.tolist()):
        assert cached == len(PROMPTS[row]) + 8 == state.rows.drafter_cached[row]
        heard = np.asarray(state.memory.rows)[row, :cached, 1] @ np.asarray(TARGET.head.weight[...]).T
        assert heard == pytest.approx(np.asarray(logits)[row, :cached], abs=1e-4)
