"""Serving while programs compile."""

import dataclasses
import threading
from concurrent.futures import wait

import pytest

from specjax import LLM, SamplingParams
from specjax.paged_attention.pages import PAGE_SIZE
from tests.engine.checks import assert_pool_is_whole, no_compiling, outputs
from tests.engine.test_families import assert_greedy
from tests.tiny_models import tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.mark.parametrize("drafts_first", [False, True])
def test_requests_use_the_programs_that_are_ready_and_later_all_of_them(drafts_first):
    model = tiny_model()
    llm = LLM(model, "ngram", max_num_seqs=2, max_model_len=PAGE_SIZE + 30)
    if drafts_first:  # as a network's would on a GPU, in an engine that is not warmed up
        llm._runner.levels.first = lambda bucket: 0
    compiler, released = llm._runner.compiler, threading.Event()
    submit = compiler.submit

    def held_back(lowerings, *, deferred):
        held = {key: lambda lower=lower: released.wait() and lower() for key, lower in lowerings.items()}
        return submit(held if deferred else lowerings, deferred=deferred)

    compiler.submit = held_back
    prompts = [[1, 2, 3] * 25, [4], [1, 2, 3] * 25]
    params = [GREEDY, dataclasses.replace(GREEDY, speculate=False), GREEDY]
    try:
        futures = llm.warm_up_in_background()
        with no_compiling():
            early = llm.generate(prompts, params)
        assert not all(future.done() for future in futures) and llm._scheduler.bursts.most_rows == 1
        assert not any(result.stats.drafted for result in early)
    finally:
        released.set()
    wait(futures)
    with no_compiling():
        late = llm.generate(prompts, params)
        llm.generate([[5, 6]], dataclasses.replace(GREEDY, prompt_logprobs=1))
    assert outputs(early) == outputs(late) and llm._scheduler.bursts.most_rows == 2
    for result in early:
        assert_greedy(model, result)
    assert_pool_is_whole(llm)


def test_requests_do_without_a_batch_size_that_did_not_compile(caplog):
    model = tiny_model()
    llm = LLM(model, max_num_seqs=2, max_model_len=PAGE_SIZE + 30)
    compiler = llm._runner.compiler
    builder = compiler.builder

    def fail():
        raise RuntimeError("no kernel for this shape")

    compiler.builder = lambda program, *rest: fail if program[:2] == ("burst", 2) else builder(program, *rest)
    errors = [future.exception() for future in llm.warm_up_in_background()]
    assert [str(error) for error in errors if error] == ["no kernel for this shape"]
    assert "no kernel for this shape" in caplog.text
    with no_compiling():
        results = llm.generate([[1, 2, 3], [4]], GREEDY)
    for result in results:
        assert_greedy(model, result)
