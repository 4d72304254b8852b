"""Recurrent layers with the prefix cache, preemption and scores, and what is refused for them."""

import dataclasses

import jax
import numpy as np
import pytest

from specjax import LLM, BeamSearchParams, DrafterConfig, SamplingParams, SpecjaxError, decode, load_drafter, load_model
from specjax.engine.setup.kernel_plan import kernel_plan
from specjax.kernels.choice import Choice
from specjax.model.draft.eagle import random_eagle
from specjax.model.presets import preset_config
from specjax.model.registry import abstract_model
from specjax.paged_attention.pages import PAGE_SIZE
from tests.decode.reference import logits_of
from tests.devices import pretend_device
from tests.engine.beam_reference import assert_equal, plain_search
from tests.engine.checks import assert_pool_is_whole, no_compiling
from tests.engine.test_families import assert_greedy
from tests.model.test_families import FOLDERS

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
CONTEXT = 4 * PAGE_SIZE - 12


def text(seed, length):
    return np.random.default_rng(seed).integers(48, size=length).tolist()


@pytest.fixture(scope="module")
def model():
    return load_model(FOLDERS["qwen3_5_text"], "float32")


@pytest.fixture(scope="module")
def engine(model):
    llm = LLM(model, "suffix", adaptive=False, max_num_seqs=3, max_model_len=CONTEXT, kv_cache_tokens=7 * PAGE_SIZE)
    llm._runner.levels.bucket = lambda rows: 3  # one program in place of three
    llm.warm_up()
    return llm


@pytest.fixture
def llm(engine):
    engine.release_cache()
    yield engine
    assert_pool_is_whole(engine)


def cached_tokens(llm, model, prompts, params=GREEDY):
    with no_compiling():
        results = llm.generate(prompts, params)
    for result in results:
        assert_greedy(model, result)
    return [result.cached_tokens for result in results]


def test_a_prompt_resumes_at_its_last_snapshot_and_where_prompts_have_branched(llm, model):
    shared = text(0, PAGE_SIZE + 5)
    first, second, third, fourth = (shared + text(seed, PAGE_SIZE) for seed in range(1, 5))
    assert cached_tokens(llm, model, [first]) == [0]
    assert cached_tokens(llm, model, [first]) == [2 * PAGE_SIZE]
    assert cached_tokens(llm, model, [second, third, fourth]) == [0, PAGE_SIZE, PAGE_SIZE]


def test_samples_of_one_prompt_share_its_prefill(llm, model):
    results = llm.generate([text(0, PAGE_SIZE + 9)], dataclasses.replace(GREEDY, n=3))
    assert [result.cached_tokens for result in results] == [0, PAGE_SIZE, PAGE_SIZE]
    for result in results:
        assert_greedy(model, result)


def test_a_slot_forgets_the_row_before_even_for_a_prompt_of_one_token(llm, model):
    assert cached_tokens(llm, model, [text(0, 20)] * 3 + [[5], [6], [7]]) == [0] * 6


@pytest.mark.slow
def test_preempted_rows_resume_with_their_own_state(llm, model):
    before = llm.metrics().preemptions
    long = dataclasses.replace(GREEDY, max_tokens=CONTEXT - 30)
    cached_tokens(llm, model, [text(seed, 30) for seed in range(3)], long)
    assert llm.metrics().preemptions > before


def test_pins_outlast_other_snapshots_and_one_too_many_is_refused(llm, model):
    pinned = text(0, 2 * PAGE_SIZE + 3)
    llm.pin_prefix(pinned)
    llm.generate([text(seed, PAGE_SIZE + 3) for seed in range(1, 15)], dataclasses.replace(GREEDY, max_tokens=1))
    prompts = [pinned + text(1, 2), pinned[: 2 * PAGE_SIZE - 1] + text(2, 6)]
    assert cached_tokens(llm, model, prompts, dataclasses.replace(GREEDY, cache_salt="a")) == [2 * PAGE_SIZE, PAGE_SIZE]

    small = LLM(model, max_num_seqs=1, max_model_len=CONTEXT)
    entries = small._scheduler.kv_manager.snapshots.cache
    entries.pin([entries.add(key).key for key in (b"a", b"b")])
    with pytest.raises(SpecjaxError, match="recurrent state of another pinned prefix"):
        small.pin_prefix(pinned)


def test_scores_of_several_requests_after_a_cache_hit(llm, model):
    prompts = [text(0, 2 * PAGE_SIZE + 5), text(1, PAGE_SIZE + 1)]
    llm.generate(prompts, GREEDY)
    asked = [{"prompt_logprobs": 0}, {"return_generation_logits": True}]
    first, second = llm.generate(prompts, [dataclasses.replace(GREEDY, **each) for each in asked])
    logits = logits_of(model, np.array([prompts[0] + first.token_ids]))[0]
    expected = jax.nn.log_softmax(logits)[np.arange(len(prompts[0]) - 1), np.array(prompts[0][1:])]
    assert first.cached_tokens
    np.testing.assert_allclose([each.logprob for each in first.prompt_logprobs[1:]], expected, atol=1e-4)
    logits = logits_of(model, np.array([prompts[1] + second.token_ids]))[0]
    np.testing.assert_allclose(second.generation_logits, logits[len(prompts[1]) - 1 : -1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_the_pure_function_with_pools_that_were_used_before(name):
    model = load_model(FOLDERS[name], "float32")
    drafter = load_drafter(DrafterConfig(random_eagle(model.config, "float32"), depth=2), model)
    pools = decode.create_pools(model, drafter, batch=2, max_length=160)
    for seed in range(2):
        prompts = [text(seed, 140), [7]]
        options = {"max_tokens": 20, "drafter": drafter, "stop_tokens": np.array([-1]), "return_logits": True}
        found = decode.jit_generate(model, *decode.pad_prompts(prompts), pools=pools, backend="xla", **options)
        pools = found.pools
        for row, prompt in enumerate(prompts):
            logits = logits_of(model, np.array([prompt + found.tokens[row].tolist()]))[0, :-1]
            assert found.tokens[row].tolist() == logits[len(prompt) - 1 :].argmax(axis=-1).tolist()
            np.testing.assert_allclose(found.logits[row, : len(logits)], logits, atol=1e-4)
    with pytest.raises(SpecjaxError, match="recurrent state of 2 rows, not of 3"):
        decode.jit_generate(model, *decode.pad_prompts([[1]] * 3), pools=pools, **options)


def test_beams_take_their_parents_state_and_wait_for_slots(llm, model):
    prompts = [text(0, 70), text(1, 1)]
    params = BeamSearchParams(beam_width=3, max_tokens=20, ignore_eos=True)
    job = llm.submit(text(2, 9), GREEDY)
    for prompt, beams in zip(prompts, llm.beam_search(prompts, params), strict=True):
        assert_equal(beams, plain_search(model, prompt, params))
    assert_greedy(model, job.results()[0])


def test_what_cannot_run_is_refused_by_name(engine, model):
    with pytest.raises(SpecjaxError, match="beam_width must be at most max_num_seqs, 3"):
        engine.beam_search([[1, 2]], BeamSearchParams(beam_width=4, max_tokens=2))
    with pytest.raises(SpecjaxError, match="A model with recurrent layers cannot draft"):
        LLM(model, model)
    with pytest.raises(SpecjaxError, match="Sparse drafting needs a model whose layers all keep keys"):
        LLM(model, "self")
    for setting in ({"kv_cache_dtype": "int8"}, {"sliding_window": 8}):
        with pytest.raises(SpecjaxError, match="are for attention layers, and this model has none"):
            LLM(FOLDERS["mamba2"], **setting)


@pytest.mark.parametrize(
    ("preset", "scan", "norm"),
    [("qwen3.5-9b", "32 heads of 128 x 128", 128), ("nemotron-h-8b", "128 heads of 128 x 64", 1024)],
)
def test_on_a_hopper_the_plan_shows_the_recurrent_kernels(preset, scan, norm, monkeypatch):
    pretend_device(monkeypatch, platform="gpu", compute_capability=(9, 0))
    plan = kernel_plan(abstract_model(preset_config(preset), "bfloat16"))
    assert plan[f"recurrent scan, {scan}"] == plan[f"gated norm, groups of {norm}"] == Choice("mosaic")
