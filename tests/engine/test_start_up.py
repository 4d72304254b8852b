"""Serving while programs compile, and what a second process need not trace again."""

import dataclasses
import threading
from concurrent.futures import wait

import jax
import jax.numpy as jnp
import pytest

from specjax import LLM, DrafterConfig, SamplingParams, load_model
from specjax.decode.drafters.ngram import NGram
from specjax.engine.executor import programs
from specjax.engine.executor.compiler import Program
from specjax.engine.executor.dispatch import Flat, program
from specjax.kernels import lowering_cache
from specjax.model.draft.eagle import random_eagle
from specjax.paged_attention.pages import PAGE_SIZE
from tests.devices import pretend_device
from tests.engine.checks import assert_pool_is_whole, no_compiling, outputs
from tests.engine.test_families import assert_greedy
from tests.model.test_families import FOLDERS
from tests.tiny_models import tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=12)


def test_requests_use_the_programs_that_are_ready_and_later_all_of_them():
    model = tiny_model()
    llm = LLM(model, "ngram", max_num_seqs=2, max_model_len=PAGE_SIZE + 30)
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


@pytest.fixture
def kept(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "specjax-programs"
    jax.config.update("jax_compilation_cache_dir", before)


@dataclasses.dataclass(frozen=True)
class UsersOwn:
    length: int


def test_a_program_is_traced_again_only_if_something_that_it_depends_on_may_have_changed(kept, monkeypatch):
    traces = []

    def scale(flat, x, drafter):
        traces.append(drafter)
        return {"scaled": x * drafter.length}

    def as_a_new_process(drafter, size=2):
        traces.clear()
        result = program("drafter", donate=())(scale)(Flat([], None, None), jnp.ones(size), drafter)
        assert result["scaled"].tolist() == [drafter.length] * size
        return len(traces)

    assert [as_a_new_process(NGram(length=3)) for _ in range(2)] == [1, 0]
    assert as_a_new_process(NGram(length=4)) == as_a_new_process(NGram(length=3), size=5) == 1
    assert [as_a_new_process(UsersOwn(3)) for _ in range(2)] == [1, 1]
    with jax.default_matmul_precision("highest"):
        assert as_a_new_process(NGram(length=3)) == 1
    for file in kept.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert [as_a_new_process(NGram(length=3)) for _ in range(2)] == [1, 0]
    monkeypatch.setattr(lowering_cache, "_code_digest", lambda: b"an upgrade")
    assert as_a_new_process(NGram(length=3)) == 1


def test_an_engines_burst_is_kept_and_still_updates_its_state_in_place(kept):
    runner = LLM(tiny_model(), "suffix", max_num_seqs=1, max_model_len=37)._runner
    arguments = runner._burst_arguments((), 1, 0, 0)
    before = set(kept.iterdir())
    text = programs.burst.lower(*arguments).as_text()
    assert len(set(kept.iterdir()) - before) == 1
    assert text.count("tf.aliasing_output") == len(jax.tree.leaves(arguments[1]))


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, "qwen3_next"])
def test_programs_with_hopper_kernels_can_be_kept(family, kept, monkeypatch):
    """An export refuses calls that it does not know, and only a GPU's lowering has those of the kernels."""
    sizes = {"vocab_size": 320, "hidden_size": 192, "intermediate_size": 320, "head_dim": 64}
    model = load_model(FOLDERS[family]) if family else tiny_model(**sizes)
    drafter = DrafterConfig(random_eagle(model.config, "bfloat16"), lookup="suffix")
    runner = LLM(model, drafter, dtype="bfloat16", max_num_seqs=2, max_model_len=300)._runner
    runner.use(runner.speculator.replace(backend="mosaic"))
    lowerings = [runner._lowering(each) for each in (Program("burst", 2, 0), *runner.passes(2))]
    pretend_device(monkeypatch, platform="gpu")
    monkeypatch.setattr(jax.export, "default_export_platform", lambda: "cuda")
    for lower in lowerings:
        traced = lower.func.__self__.trace(*lower.args)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "call_exported" in text and ("mosaic_gpu" in text or family)
