import dataclasses
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.cache.paged import KVCache
from specjax.checkpoint.folder import open_checkpoint
from specjax.decode import Sampling, StaticTree
from specjax.decode.drafters.eagle import EAGLE_CHOICES, Eagle
from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.generation import begin, create_pools
from specjax.decode.rows import Rows
from specjax.decode.stepper import jit_prefill, pad_prompts, rounds_from
from specjax.errors import DrafterError
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.eagle_loader import eagle_layout, load_eagle
from specjax.model.loading.kinds import load_model
from specjax.paged_attention.attention import PagedCache
from tests.decode.cases.eagle import EAGLE_1
from tests.tiny_models import TINY, tiny_model

GOLDEN = Path(__file__).parents[2] / "golden" / "eagle"
EXPECTED = dict(np.load(GOLDEN / "expected.npz"))
TOKENS, LENGTHS = EXPECTED.pop("tokens").astype(np.int32), EXPECTED.pop("lengths").astype(np.int32)

PAGE_SIZE, CHUNK, STEPS = 4, 6, 3
TABLE = 1 + np.random.default_rng(0).permutation(32).astype(np.int32).reshape(2, 16)
UNWRITTEN_PAGE = TABLE.size + 1


@functools.cache
def target_and_states():
    """The golden target, and its state at every tap for whole chunks of the prompts."""

    @jax.jit
    def states(target):
        tokens = jnp.pad(TOKENS, [(0, 0), (0, -TOKENS.shape[1] % CHUNK)])
        width, pool = tokens.shape[1], target.create_pool(UNWRITTEN_PAGE, PAGE_SIZE)
        cache = PagedCache.extend(pool, TABLE, "xla", prefix=0 * LENGTHS, live=LENGTHS, mask=width)
        return target(tokens, jnp.arange(width)[None], cache, (*range(target.config.num_layers + 1), -1))[1]

    target = load_model(GOLDEN / "target")
    return target, states(target)


@jax.jit
def _draft(drafter, target, states, sampling, table):
    rows = Rows.create(jnp.asarray(TOKENS), LENGTHS, LENGTHS + 1, -jnp.ones((2, 1), int), sampling, jnp.arange(2))
    rows = rows.replace(cached=jnp.asarray(LENGTHS - 1))
    pool = jax.tree.map(lambda data: data + jnp.nan, drafter.create_pool(target, UNWRITTEN_PAGE + 1, PAGE_SIZE))
    context = Context(target, KVCache((), (jnp.asarray(TABLE),), None), rows, jnp.ones(2, bool), "xla")

    def take_in(memory, offset):
        start = jnp.minimum(offset, rows.cached)  # the shorter row ends with empty chunks
        tapped = jax.lax.dynamic_slice_in_dim(states[:, :, list(drafter.taps)], offset, CHUNK, axis=1)
        chunk = Chunk(start, jnp.minimum(rows.cached - start, CHUNK), rows.window(start, CHUNK + 1), tapped)
        return drafter.prefill(context, memory, chunk), None

    memory = Memory(drafter.create_memory(target, 2), pool)
    memory, _ = jax.lax.scan(take_in, memory, jnp.arange(0, states.shape[1], CHUNK))
    tree, _ = drafter.propose(context.replace(target_cache=KVCache((), (table,), None)), memory)
    return tree.tokens[:, 1:], tree.drawn_from[:, :STEPS]


def draft(head, window=None, sampling=None, table=TABLE):
    """A chain's tokens, and the logits that each was chosen from."""
    return _draft(
        Eagle(StaticTree.chain(STEPS), head, window), *target_and_states(), sampling or Sampling.create(2), table
    )


def golden_head(name):
    return load_eagle(open_checkpoint(GOLDEN / name), target_and_states()[0].config)


@pytest.mark.parametrize("name", EXPECTED)
def test_logits_match_the_oracle_over_three_steps(name):
    tokens, logits = draft(golden_head(name))
    np.testing.assert_allclose(logits, EXPECTED[name], atol=1e-4, rtol=0)
    np.testing.assert_array_equal(tokens, EXPECTED[name].argmax(axis=-1))


def test_a_reduced_vocabulary_gets_the_noise_of_the_targets_ids():
    sampling = Sampling.create(2, temperature=1.0, seed=[3, 4])
    tokens, logits = draft(golden_head("original"), sampling=sampling)
    as_the_target_samples = jax.jit(Sampling.noisy)(sampling, logits, LENGTHS[:, None] + np.arange(STEPS))
    np.testing.assert_array_equal(tokens, np.argmax(as_the_target_samples, axis=-1))
    assert (tokens != EXPECTED["original"].argmax(axis=-1)).any()


def test_a_window_is_exact_and_reads_no_page_before_it():
    head = golden_head("speculators")
    [window] = head.config.windows
    head.config = dataclasses.replace(head.config, windows=())
    left_behind = np.arange(TABLE.shape[1]) < (LENGTHS[:, None] - 1 - window) // PAGE_SIZE
    assert left_behind.any()

    _, logits = draft(head, window, table=np.where(left_behind, UNWRITTEN_PAGE, TABLE))
    np.testing.assert_allclose(logits, EXPECTED["speculators"], atol=1e-4, rtol=0)


@jax.jit
def _begin(target, drafter, prompts, lengths):
    pools = create_pools(target, drafter, batch=len(prompts), max_length=prompts.shape[1] + 500, page_size=8)
    return begin(target, prompts, lengths, max_tokens=500, drafter=drafter, pools=pools)


@pytest.mark.slow
def test_after_twenty_rounds_the_cache_equals_a_fresh_prefill():
    # The drafter and the shapes are those of the suite over all drafters, whose programs this shares.
    target, drafter = EAGLE_1.build()

    def prefilled(prompts):
        speculator, state = _begin(target, drafter, *pad_prompts(prompts, 537))
        return speculator, jit_prefill(speculator, state)

    def cached(state, row):
        pages = np.asarray(state.memory.pool.data)[:, np.asarray(state.pages[0].table)[row]]
        return np.concatenate(pages.swapaxes(0, 1), axis=-2)[..., : np.asarray(state.rows.cached)[row], :]

    *_, (used, _) = itertools.islice(rounds_from(*prefilled([[5], [1, 2], list(range(17)), [3, 9] * 30])), 20)
    rows = jax.device_get(used.rows)
    assert (rows.counts.accepted > 10).all()
    _, fresh = prefilled([tokens[:length] for tokens, length in zip(rows.tokens, rows.lengths, strict=True)])

    np.testing.assert_allclose(used.memory.rows, fresh.memory.rows, atol=1e-4)
    for row in range(4):
        np.testing.assert_allclose(cached(used, row), cached(fresh, row), atol=1e-4)


def test_the_published_tree_has_its_published_shape():
    assert np.bincount([len(path) for path in StaticTree(EAGLE_CHOICES).choices]).tolist() == [0, 4, 8, 8, 3, 2]


@pytest.mark.parametrize("window", [0, -1, 2.0, True])
def test_a_bad_window_is_refused(window):
    with pytest.raises(DrafterError, match="window must be a positive integer"):
        Eagle(StaticTree.chain(2), golden_head("eagle1"), window)


def test_a_head_for_another_target_is_refused_before_it_runs():
    with pytest.raises(DrafterError, match="hidden size of 16, and this one has 32"):
        _begin(tiny_model(), Eagle(StaticTree.chain(2), golden_head("eagle1")), *pad_prompts([[1]]))


def test_a_head_loaded_without_its_target_does_not_guess_its_taps():
    with pytest.raises(DrafterError, match="load_eagle"):
        _ = Eagle(StaticTree.chain(2), eagle_layout(open_checkpoint(GOLDEN / "original")).abstract).taps


@pytest.mark.parametrize(("version", "taps", "logits"), [(1, 1, 32_100), (3, 3, 32_000)])
def test_a_random_head_fits_its_target(version, taps, logits):
    config = dataclasses.replace(TINY, vocab_size=32_100)
    head = random_eagle(config, jnp.bfloat16, version)
    head.config.check_fits(config)
    ids = np.arange(config.vocab_size) if head.token_ids() is None else np.asarray(head.token_ids())
    assert (head.dtype, len(head.config.taps), len(set(ids))) == (jnp.bfloat16, taps, logits)
    assert ids.min() >= 0
    assert ids.max() < config.vocab_size
