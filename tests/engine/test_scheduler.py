"""Requests that come, go and share the pool."""

import dataclasses
import threading

import jax.numpy as jnp
import pytest

from specjax import GenerationError, SamplingParams, SpecjaxError
from specjax.engine.executor import programs
from specjax.engine.setup.capacity import plan_capacity
from tests.devices import pretend_device
from tests.engine.checks import assert_pool_is_whole, outputs
from tests.tiny_models import blurred

SHORT = SamplingParams(seed=0, max_tokens=8, ignore_eos=True)
LONG = SamplingParams(seed=1, max_tokens=None, ignore_eos=True)


def prompt(first, length=140):
    return [first, *range(10, 9 + length)]


def cached(llm, *prompts):
    return [llm.generate([each], SHORT)[0].cached_tokens for each in prompts]


@pytest.mark.parametrize("caching", [True, False])
def test_samples_differ_and_share_their_prompts_pages(make_llm, caching):
    llm = make_llm(enable_prefix_caching=caching)
    results = llm.generate([prompt(1)], dataclasses.replace(SHORT, n=4))
    assert [(result.index, result.cached_tokens) for result in results] == [(0, 0), (1, 128), (2, 128), (3, 128)]
    assert len({tuple(result.token_ids) for result in results}) == 4
    [again] = llm.generate([prompt(1)], SHORT)
    assert (again.token_ids, again.cached_tokens) == (results[0].token_ids, 128 * caching)
    assert_pool_is_whole(llm)


def test_the_least_recently_used_prefix_goes_first_and_a_pinned_one_stays(make_llm):
    llm = make_llm()  # eight pages, of which a running request takes three and leaves two
    llm.pin_prefix(prompt(1))
    assert cached(llm, prompt(2), prompt(3), prompt(2)) == [0, 0, 128]
    assert cached(llm, prompt(4), prompt(2), prompt(3), prompt(5), prompt(6), prompt(1)) == [0, 128, 64, 0, 0, 128]
    assert_pool_is_whole(llm)


def test_a_pin_serves_every_salt_with_the_text_of_a_cold_start(make_llm):
    llm = make_llm()
    [cold] = llm.generate([prompt(1)], dataclasses.replace(SHORT, cache_salt="cold"))
    llm.pin_prefix(prompt(1, 70))
    results = [llm.generate([prompt(1)], dataclasses.replace(SHORT, cache_salt=salt))[0] for salt in "aab"]
    assert [result.cached_tokens for result in results] == [64, 128, 64]
    assert outputs(results) == outputs([cold] * 3)
    assert_pool_is_whole(llm)


def test_a_newcomer_passes_a_request_for_many_samples_and_changes_none_of_their_texts(make_llm):
    llm = make_llm()
    params = dataclasses.replace(LONG, n=8, max_tokens=100)
    alone = llm.generate([[1]], params)
    ended = []
    newcomers = []

    def on_delta(delta):
        if not newcomers:
            one_token = dataclasses.replace(SHORT, max_tokens=1)
            newcomers.append(llm.submit([2], one_token, lambda _: ended.append("newcomer")))
        if delta.result:
            ended.append("sample")

    assert outputs(llm.submit([1], params, on_delta).results()) == outputs(alone)
    assert ended.index("newcomer") <= llm._runner.capacity.max_num_seqs
    assert_pool_is_whole(llm)


@pytest.mark.parametrize("group", ["alice", ([],)])
def test_a_bad_group_is_the_callers_error(make_llm, group):
    with pytest.raises(SpecjaxError, match="group must"):
        make_llm().submit([1], SHORT, group=group)


def test_a_pin_gives_way_to_a_request_that_could_never_run_beside_it(make_llm, caplog):
    llm = make_llm()
    for first in (1, 2, 3):
        llm.pin_prefix(prompt(first))
    assert llm.generate([[4]], LONG)[0].finish_reason == "length"
    assert "pinned" in caplog.text


def test_a_reply_is_cached_for_the_next_turn(make_llm):
    llm = make_llm()
    [first] = llm.generate([[1]], dataclasses.replace(LONG, max_tokens=150))
    assert cached(llm, [1, *first.token_ids, 5]) == [128]


def test_new_weights_and_releasing_empty_the_cache(make_llm, model):
    llm = make_llm()
    for empty in (lambda: llm.update_weights(model), llm.release_cache):
        llm.pin_prefix(prompt(1))
        empty()
        assert llm.metrics().pages_cached == 0
        assert cached(llm, prompt(1), prompt(1)) == [0, 128]
    llm.release_cache()
    assert llm._runner._device is None


def test_a_request_under_way_survives_a_release_with_its_text(make_llm):
    llm = make_llm()
    stream = llm.stream([1], LONG)
    next(stream)
    llm.release_cache()
    assert outputs([list(stream)[-1].result]) == outputs(llm.generate([[1]], LONG))


def test_cancelling_keeps_the_tokens_so_far_wherever_the_request_is(make_llm):
    llm, submitted = make_llm(), threading.Event()
    [whole] = llm.generate([[1]], LONG)
    llm._worker.post(submitted.wait)
    running = llm.submit([1], LONG, on_delta=lambda delta: running.cancel())
    waiting = llm.submit([1], LONG)
    waiting.cancel()
    submitted.set()
    [cut], [never] = running.results(), waiting.results()
    assert (cut.finish_reason, never.finish_reason, never.token_ids) == ("cancelled", "cancelled", [])
    assert 0 < len(cut.token_ids) < len(whole.token_ids) and cut.token_ids == whole.token_ids[: len(cut.token_ids)]
    assert_pool_is_whole(llm)


def test_a_stream_goes_on_between_the_chunks_of_a_long_prompt(make_llm):
    llm, events, jobs = make_llm(), [], []
    llm._runner.brief_prefill, prefill = 32, llm._runner.prefill
    llm._runner.prefill = lambda *arguments: (events.append("c"), prefill(*arguments))

    def on_delta(delta):
        events.append("t")
        jobs.extend([] if jobs else [llm.submit(prompt(2, 150), SHORT)])

    llm.submit([1], LONG, on_delta).results()
    jobs[0].results()
    assert "ctctctc" in "".join(events)


def test_a_non_finite_logit_fails_its_own_request_alone(make_llm, model):
    broken = blurred(model, 0)
    broken.embedding.weight[...] = broken.embedding.weight[...].at[9].set(jnp.nan)
    llm, params = make_llm(target=broken), dataclasses.replace(SHORT, logit_bias={9: -100})
    with pytest.raises(GenerationError, match=r"Result 2 of 9.*NaN") as caught:
        llm.generate([[3], [9] * 70, *([n] * 70 for n in range(10, 17))], params)
    first, failed, *others = caught.value.results
    assert failed is None and llm.metrics().failure is None
    assert outputs([first, *others]) == outputs(
        make_llm().generate([r.prompt_token_ids for r in (first, *others)], params)
    )
    assert_pool_is_whole(llm)


def test_a_failure_of_the_engine_ends_every_request_and_the_next_one_works(make_llm, monkeypatch):
    llm, burst = make_llm(), programs.burst

    def broken(*arguments):
        burst(*arguments)
        raise MemoryError("the device is full")

    broken.lower = burst.lower
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="device is full") as caught:
        patch.setattr(programs, "burst", broken)
        llm.generate([[1]] * 6, SHORT)
    assert caught.value.results == [None] * 6 and "device is full" in llm.metrics().failure
    assert len(llm.generate([[1]], SHORT)[0].token_ids) == 8 and llm.metrics().failure is None
    assert_pool_is_whole(llm)


def test_a_listener_that_raises_ends_only_its_own_job(make_llm):
    llm = make_llm()
    faulty, other = llm.submit([1], LONG, on_delta=lambda delta: 1 / 0), llm.submit([2], SHORT)
    with pytest.raises(ZeroDivisionError):
        faulty.results()
    assert other.results()[0].finish_reason == "length"


def test_the_pool_follows_the_share_of_memory_that_it_is_given(make_llm, monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 10**9, "bytes_in_use": 2 * 10**8}

    llm = make_llm()
    monkeypatch.setattr("jax.local_devices", lambda: [Card()])
    pretend_device(monkeypatch, platform="gpu")

    def pool_bytes(share):
        pages = plan_capacity(llm._runner.speculator.target, llm._runner.levels, None, None, share).pages[0]
        return pages * 2 * (2 * 2 * 2 * 64 * 8 * 4)  # for the target and for its drafter

    assert 5.5e8 < pool_bytes(0.9) < 7e8 and pool_bytes(0.9) - pool_bytes(0.5) == pytest.approx(4e8, rel=0.05)
    with pytest.raises(SpecjaxError, match="gpu_memory_utilization"):
        pool_bytes(0.2)
