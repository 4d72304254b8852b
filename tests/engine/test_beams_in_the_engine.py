"""Beam search beside other requests, over many pages and with text, against a search that keeps no cache."""

import dataclasses
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import LLM, BeamSearchParams, SamplingParams
from specjax.engine.scheduler import bursts
from specjax.errors import GenerationError, RequestError
from tests.decode.reference import logits_of
from tests.engine.beam_reference import CONTEXT, assert_equal, plain_search
from tests.engine.checks import assert_pool_is_whole, outputs
from tests.tiny_loras import write_lora
from tests.tiny_models import tiny_model

LONG = BeamSearchParams(beam_width=3, max_tokens=70, ignore_eos=True)
SHORT = dataclasses.replace(LONG, max_tokens=12)


def tokens(seed, length, vocab_size=320):
    return np.random.default_rng(seed).integers(8, vocab_size, size=length).tolist()


@pytest.fixture(scope="module")
def engine(make_llm):
    llm = make_llm()
    llm._runner.levels.bucket = lambda rows: 4  # one program in place of two
    return llm


@pytest.fixture
def llm(engine):
    engine.release_cache()
    yield engine
    assert_pool_is_whole(engine)


@pytest.fixture
def short_bursts(monkeypatch):
    """Bursts are sized by the clock, so on a fast machine a request could end before another has had a turn."""
    monkeypatch.setattr(bursts, "_LONG_SECONDS", 1e-6)
    monkeypatch.setattr(bursts, "_SHORT_SECONDS", 1e-6)


def poison(llm):
    def fill():
        device = llm._runner.device
        device.state = device.state.replace(pools=jax.tree.map(lambda x: x * np.nan, device.state.pools))

    llm._worker.post(fill).result()


@pytest.mark.parametrize("length", [1, 64, 65, 100])
def test_beams_fork_across_pages_and_read_nothing_stale(llm, model, length):
    poison(llm)
    prompt = tokens(length, length)
    params = dataclasses.replace(LONG, max_tokens=65)
    [beams] = llm.beam_search([prompt], params)
    assert_equal(beams, plain_search(model, prompt, params))


def test_a_search_may_fill_the_pool_and_one_token_more_is_refused(llm, model):
    prompt = tokens(0, 30)
    params = dataclasses.replace(LONG, beam_width=4, max_tokens=99)
    [beams] = llm.beam_search([prompt], params)
    assert_equal(beams, plain_search(model, prompt, params))
    with pytest.raises(RequestError, match=r"need a cache of 768 tokens, and it holds 512.*kv_cache_tokens"):
        llm.beam_search([prompt], dataclasses.replace(params, max_tokens=100))
    assert llm.beam_search([prompt], dataclasses.replace(params, max_tokens=None)) == [beams]


def test_searches_and_samples_that_preempt_each_other_give_what_they_give_alone(llm, short_bursts):
    prompts = [tokens(seed, 20 + 15 * seed) for seed in range(3)]
    searches = [
        dataclasses.replace(LONG, no_repeat_ngram_size=2),
        dataclasses.replace(LONG, beam_width=2, num_beam_groups=2, diversity_penalty=0.5, stop="never said"),
        dataclasses.replace(LONG, regex="([a-f]{3}[0-9])+", min_tokens=60, ignore_eos=False),
    ]
    sampled = SamplingParams(seed=1, max_tokens=150, ignore_eos=True)
    alone = [llm.beam_search([prompt], params)[0] for prompt, params in zip(prompts, searches, strict=True)]
    expected = outputs(llm.generate("a", sampled))
    before = llm.metrics().preemptions
    job = llm.submit("a", sampled)
    together = llm.beam_search(prompts, searches)
    assert llm.metrics().preemptions > before
    assert outputs(job.results()) == expected
    for found, wanted in zip(together, alone, strict=True):
        assert_equal(found, [(beam.score, beam.token_ids) for beam in wanted])


@pytest.mark.parametrize("changes", [{}, {"stop": "never said"}, {"regex": "([a-f]{3}[0-9])+", "ignore_eos": False}])
def test_a_search_goes_on_where_it_was_after_it_has_lost_its_cache(llm, changes):
    params = dataclasses.replace(LONG, min_tokens=70, **changes)
    [expected] = llm.beam_search("abc", params)
    scheduler = llm._scheduler
    run = scheduler._searches.run
    lost_at = []

    def run_and_lose(plan, totals):
        ended = run(dataclasses.replace(plan, steps=min(plan.steps, 5)), totals)
        steps = plan.sequences[0].request.search.steps
        if steps >= 20 * (1 + len(lost_at)) and not ended:
            lost_at.append(steps)
            llm._worker.post(scheduler.clear if len(lost_at) % 2 else scheduler.restart)
        return ended

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler._searches, "run", run_and_lose)
        assert llm.beam_search("abc", params) == [expected]
    assert len(lost_at) == 3


def test_other_requests_get_tokens_during_a_search_and_it_gets_steps_during_theirs(llm, short_bursts):
    llm.beam_search("b", SHORT)
    llm.generate("a")
    order = []
    gate = threading.Event()
    llm._worker.post(gate.wait)
    sampled = SamplingParams(temperature=0, max_tokens=120, ignore_eos=True)
    jobs = [
        llm.submit("a", sampled, lambda delta: order.append("sample")),
        llm.submit("b", dataclasses.replace(LONG, beam_width=1, max_tokens=120), lambda delta: order.append("beam")),
    ]
    gate.set()
    for job in jobs:
        job.results()
    assert re.search("sample.*beam.*sample", " ".join(order))
    assert re.search("beam.*sample.*beam", " ".join(order))


def test_a_search_uses_the_prefix_cache_and_adds_to_it(llm):
    prompt = tokens(1, 70)
    [cold] = llm.submit(prompt, dataclasses.replace(SHORT, n=1)).results()
    [warm] = llm.submit(prompt, dataclasses.replace(SHORT, n=1)).results()
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 64)
    assert cold.token_ids == warm.token_ids
    assert llm.generate([prompt])[0].cached_tokens == 64


@pytest.mark.parametrize("seed", range(6))
def test_stop_strings_end_beams_and_cut_their_text(llm, model, seed):
    prompt = tokens(seed, 5)
    decode = llm.tokenizer.backend.decode
    allowed = [token for token in range(8, 320) if decode([token]).isascii()]
    params = dataclasses.replace(SHORT, early_stopping="never", allowed_token_ids=allowed, min_tokens=seed % 2 * 2)
    [free] = llm.beam_search([prompt], params)
    stops = [free[0].text[3 + seed : 5 + seed], free[-1].text[-3:]]

    def stopped(ids):
        before = len(decode(ids[:-1]))
        found = any(stop in decode(ids)[max(before - len(stop) + 1, 0) :] for stop in stops)
        return found and len(ids) > params.min_tokens

    def only_allowed(logprobs, ids):
        return np.where(np.isin(np.arange(320), allowed), logprobs, -np.inf)

    [beams] = llm.beam_search([prompt], dataclasses.replace(params, stop=stops, length_penalty=1.0))
    assert_equal(beams, plain_search(model, prompt, params, stopped, only_allowed))
    for beam in beams:
        whole = decode(beam.token_ids)
        assert (beam.finish_reason == "stop") == stopped(beam.token_ids)
        assert whole.startswith(beam.text + beam.stop_reason) if beam.stop_reason else beam.text == whole


def test_an_eos_ends_a_beam_and_is_not_in_its_text(llm):
    params = BeamSearchParams(beam_width=3, max_tokens=6, logit_bias={7: 4.0}, min_tokens=2)
    [beams] = llm.beam_search("a", params)
    assert "stop" in {beam.finish_reason for beam in beams}
    for beam in beams:
        assert 7 not in beam.token_ids[:-1]
        assert beam.text == llm.tokenizer.backend.decode([token for token in beam.token_ids if token != 7])


def test_a_grammar_ranks_its_texts_and_may_leave_fewer_beams(llm):
    params = BeamSearchParams(beam_width=4, max_tokens=8, choice=["x", "Q"])
    [beams] = llm.beam_search("a", params)
    assert {beam.text for beam in beams} == {"x", "Q"}
    assert all(beam.finish_reason == "stop" for beam in beams)
    one_eos = dataclasses.replace(params, bad_words=[[7]])
    assert len(llm.beam_search("a", one_eos)[0]) == 2
    with pytest.raises(RequestError, match="only 2 beams"):
        llm.submit("a", one_eos).results()


def test_a_dead_end_names_its_cause(llm):
    params = BeamSearchParams(beam_width=2, max_tokens=4, allowed_token_ids=[20], bad_words=[[20, 20]])
    with pytest.raises(GenerationError, match="Prompt 2: After 1 tokens, no token was allowed by allowed_token_ids"):
        llm.beam_search(["a", "ab"], [LONG, params])


def test_each_token_has_the_models_own_logprobs(llm, model):
    prompt = tokens(2, 4)
    [beams] = llm.beam_search([prompt], dataclasses.replace(SHORT, logprobs=3, presence_penalty=1.0))
    for beam in beams:
        expected = jax.nn.log_softmax(logits_of(model, np.array([prompt + beam.token_ids])))[0, len(prompt) - 1 :]
        assert [entry.token_id for entry in beam.logprobs] == beam.token_ids
        for entry, row in zip(beam.logprobs, np.asarray(expected), strict=False):
            assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-4)
            assert entry.top == pytest.approx({token: row[token] for token in np.argsort(-row)[:3]}, abs=1e-4)


def test_a_stream_gives_the_beams_so_far_and_then_the_result(llm, model):
    prompt = tokens(3, 4)
    *earlier, last = llm.stream_beams(prompt, LONG)
    assert [last] == llm.beam_search([prompt], LONG)
    assert len(earlier) >= 2
    assert all(beam.finish_reason is None for beams in earlier for beam in beams)
    so_far = dataclasses.replace(LONG, max_tokens=len(earlier[0][0].token_ids))
    assert_equal(earlier[0], plain_search(model, prompt, so_far))

    dropped = llm.stream_beams(prompt, LONG)
    next(dropped)
    dropped.close()


def test_a_jobs_pieces_join_to_the_beams(llm):
    params = dataclasses.replace(LONG, n=2, logprobs=1, stop_token_sequences=[[9, 9]])
    pieces = []
    results = llm.submit("abc", params, pieces.append).results()
    [beams] = llm.beam_search("abc", params)
    assert any(piece.token_ids and not piece.result for piece in pieces)
    for index, (result, beam) in enumerate(zip(results, beams, strict=True)):
        own = [piece for piece in pieces if piece.index == index]
        assert "".join(piece.text for piece in own) == result.text == beam.text
        assert [entry for piece in own for entry in piece.logprobs] == result.logprobs == beam.logprobs


def test_a_cancelled_job_keeps_the_beams_so_far(llm):
    gate = threading.Event()
    llm._worker.post(gate.wait)
    job = llm.submit("abc", dataclasses.replace(LONG, beam_width=1), lambda delta: job.cancel())
    unstarted = llm.submit("abc", LONG)
    unstarted.cancel()
    gate.set()
    [result] = job.results()
    assert result.finish_reason == "cancelled"
    assert 0 < len(result.token_ids) < 70
    assert outputs(unstarted.results()) == [([], "", "cancelled")] * 3


def no_odd_after_odd(logits, seen):
    return logits - seen.args[0] * (jnp.arange(len(logits)) % 2) * (seen.tokens[seen.length - 1] % 2)


def unsure(seen):
    return jax.nn.log_softmax(seen.logits)[seen.tokens[seen.length - 1]] < seen.args[1]


def test_functions_adapters_and_vectors(tmp_path):
    model = tiny_model(max_positions=CONTEXT)
    merged = write_lora(tmp_path / "a", model, 0)
    functions = {"logits_processors": [no_odd_after_odd], "stopping_criteria": [unsure]}
    llm = LLM(model, max_num_seqs=2, kv_cache_tokens=1024, max_loras=1, max_prompt_vectors=8, **functions)
    llm._runner.levels.bucket = lambda rows: 2
    llm.load_lora("a", tmp_path / "a")
    prompt = tokens(0, 70, 32)
    vectors = np.asarray(model.embedding.lookup(np.array(prompt[-5:]), model.config.embedding_scale))
    plain = dataclasses.replace(SHORT, processor_args=[0, -100], early_stopping="never")

    llm.pin_prefix(prompt, lora="a")
    pinned = [SamplingParams(max_tokens=1, lora=name, cache_salt="mine") for name in ("a", None)]
    assert [result.cached_tokens for result in llm.generate([prompt] * 2, pinned)] == [64, 0]
    adapted, given = llm.beam_search([prompt, [*prompt[:-5], vectors]], [dataclasses.replace(plain, lora="a"), plain])
    assert_equal(adapted, plain_search(merged, prompt, plain))
    assert_equal(given, plain_search(model, prompt, plain))

    def last_logprob(ids):
        padded = np.zeros((3, CONTEXT), np.int32)
        padded[0, : len(prompt) + len(ids)] = prompt + ids
        return jax.nn.log_softmax(np.asarray(logits_of(model, padded))[0, len(prompt) + len(ids) - 2])[ids[-1]]

    def shape(logprobs, ids):
        return logprobs - 0.5 * (np.arange(32) % 2) * ((prompt + ids)[-1] % 2)

    floor = float(np.median([entry.logprob for entry in given[0].logprobs])) - 0.4
    [beams] = llm.beam_search([prompt], dataclasses.replace(plain, processor_args=[0.5, floor]))
    assert_equal(beams, plain_search(model, prompt, plain, lambda ids: last_logprob(ids) < floor, shape))
    assert "stop" in {beam.finish_reason for beam in beams}

    [sample] = llm.generate([prompt], SamplingParams(seed=0, max_tokens=99, ignore_eos=True, processor_args=[0, -3.5]))
    sure = [last_logprob(sample.token_ids[: count + 1]) >= -3.5 for count in range(len(sample.token_ids))]
    assert sure == [True] * (len(sure) - 1) + [False]

    llm.unload_lora("a")
    [cache] = llm._worker.post(lambda: [table.cache for table in llm._scheduler.kv_manager.tables]).result()
    assert cache.evictable == len(cache) > 0
    assert_pool_is_whole(llm)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "sinks"), [(2, 0), (75, 5)])
def test_beams_give_back_the_pages_behind_a_window(length, sinks):
    model = tiny_model(windows=(6, 6), sinks=sinks, max_positions=1024)
    llm = LLM(model, max_num_seqs=2, kv_cache_tokens=15 * 64)
    prompt = tokens(0, length, 32)
    params = dataclasses.replace(LONG, max_tokens=900)
    poison(llm)
    [beams] = llm.beam_search([prompt], params)
    for beam in beams:
        logprobs = jax.nn.log_softmax(logits_of(model, np.array([prompt + beam.token_ids])))[0, length - 1 :]
        expected = np.asarray(logprobs)[np.arange(900), beam.token_ids]
        np.testing.assert_allclose([entry.logprob for entry in beam.logprobs], expected, atol=1e-3)
    assert llm.metrics().preemptions == 0
    assert_pool_is_whole(llm)
