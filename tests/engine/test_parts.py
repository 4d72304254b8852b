"""Sliding windows, LoRA and prompt vectors, in one engine, against one dense pass of a model that has none of them."""

import dataclasses

import numpy as np
import pytest

from specjax import LLM, BeamSearchParams, DrafterConfig, SamplingParams, SpecjaxError
from specjax.engine.executor import runner
from specjax.engine.setup import capacity
from tests.decode.cases import every_case
from tests.decode.reference import logits_of
from tests.engine.checks import assert_pool_is_whole, no_compiling
from tests.tiny_loras import write_lora
from tests.tiny_models import blurred, tiny_model

CONTEXT, WINDOWS, SINKS = 768, (70, 30), 3
GREEDY = SamplingParams(temperature=0, max_tokens=20)


@pytest.fixture(scope="module")
def target():
    return tiny_model(max_positions=CONTEXT)


def build(target, drafter):
    """Its cache is shorter than one row's context. It has one prefill, and one burst."""
    options = {"max_num_seqs": 4, "kv_cache_tokens": 640, "adaptive": False, "max_loras": 2, "max_prompt_vectors": 128}
    with pytest.MonkeyPatch.context() as patch:
        for module in (capacity, runner):
            patch.setattr(module, "chunk_widths", lambda *_: (32,))
        llm = LLM(target, drafter, sliding_window=WINDOWS, attention_sinks=SINKS, max_lora_rank=3, **options)
    llm._runner.levels.bucket = lambda rows: 4
    return llm


@pytest.fixture(scope="module")
def llm(target):
    return build(target, DrafterConfig(blurred(target, 0.03), depth=3, top_k=2))


def tokens(seed, length):
    return np.random.default_rng(seed).integers(32, size=length).tolist()


def assert_greedy(model, ids, result):
    padded = np.zeros((1, CONTEXT), np.int32)
    padded[0, : len(ids) + len(result.token_ids)] = ids + result.token_ids
    best = np.asarray(logits_of(model.configured(windows=WINDOWS, sinks=SINKS), padded))[0].argmax(axis=-1)
    assert result.token_ids == best[len(ids) - 1 :][: len(result.token_ids)].tolist()


@pytest.mark.slow
def test_rows_longer_than_the_cache_run_side_by_side_and_give_their_pages_back(llm, target):
    prompts, lengths = [tokens(0, 700), tokens(1, 2), tokens(0, 300), tokens(2, 190)], [60, 700, 20, 200]
    results = llm.generate(prompts, [dataclasses.replace(GREEDY, max_tokens=length) for length in lengths])
    assert [len(result.token_ids) for result in results] == lengths
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(target, prompt, result)
    assert results[1].stats.tokens_per_round > 2  # the drafter's pages slid along
    assert_pool_is_whole(llm)


@pytest.mark.slow
def test_a_prefix_that_the_window_has_left_is_still_found(llm, target):
    prompt = tokens(3, 330)
    first, second = (llm.generate([prompt], GREEDY)[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 320)
    assert_greedy(target, prompt, second)
    assert_pool_is_whole(llm)


@pytest.mark.slow
def test_scores_and_pins_need_only_a_window_of_a_prompt_longer_than_the_cache(llm, target):
    prompt = tokens(5, 700)
    [result] = llm.generate([prompt], dataclasses.replace(GREEDY, return_prompt_logits=True))
    expected = logits_of(target.configured(windows=WINDOWS, sinks=SINKS), np.array([prompt]))[0]
    np.testing.assert_allclose(result.prompt_logits, expected, atol=2e-4)
    llm.pin_prefix(prompt)
    llm.generate([tokens(6, 700)], GREEDY)
    assert llm.generate([prompt], dataclasses.replace(GREEDY, cache_salt="other"))[0].cached_tokens == 640
    llm.release_cache()


@pytest.mark.slow
def test_adapters_mix_in_a_batch_and_come_and_go_without_compiling(llm, target, tmp_path):
    merged, prompt = {name: write_lora(tmp_path / name, target, seed) for seed, name in enumerate("abc")}, tokens(4, 70)
    [plain] = llm.generate([prompt], GREEDY)

    def run(*names):
        return llm.generate([prompt] * len(names), [dataclasses.replace(GREEDY, lora=name) for name in names])

    with no_compiling():
        for name in "ab":
            llm.load_lora(name, tmp_path / name)
        b, none, a = run("b", None, "a")
        with pytest.raises(SpecjaxError, match="All 2 slots"):
            llm.load_lora("c", tmp_path / "c")
        under_way = llm.submit(prompt, dataclasses.replace(GREEDY, lora="a"))
        llm.unload_lora("a")
        [again] = under_way.results()
        llm.load_lora("a", tmp_path / "c")
        [c] = run("a")

    assert (none.token_ids, again.token_ids) == (plain.token_ids, a.token_ids)
    assert [result.cached_tokens for result in (none, b, a, again, c)] == [64, 0, 0, 64, 0]
    assert len({tuple(result.token_ids) for result in (none, a, b, c)}) == 4
    for name, result in zip("abc", (a, b, c), strict=True):
        assert_greedy(merged[name], prompt, result)
    with pytest.raises(SpecjaxError, match="called 'c'; loaded are: b, a"):
        run("c")


@pytest.mark.slow
def test_a_dropped_adapter_keeps_its_slot_while_a_request_has_it(llm, target, tmp_path):
    write_lora(tmp_path / "x", target, 0)
    for name in llm.loras:
        llm.unload_lora(name)
    for name in "xy":
        llm.load_lora(name, tmp_path / "x")
    late = llm._requests([1], dataclasses.replace(GREEDY, lora="x"))
    llm.unload_lora("x")
    with pytest.raises(SpecjaxError, match="All 2 slots"):
        llm._loras.add("z", [late[0].adapter], print)
    llm.load_lora("z", tmp_path / "x")
    with pytest.raises(SpecjaxError, match="'x' was unloaded before"):
        llm._run(late)


@pytest.mark.slow
def test_vectors_stand_for_tokens_and_the_prefix_cache_tells_them_apart(llm, target):
    table, ids = np.asarray(target.embedding.weight[...]), tokens(5, 150)
    other = [*ids[:128], ids[128] ^ 1, *ids[129:]]  # the token after a page is part of its key

    def mixed(ids):
        return [*ids[:70], table[ids[70:140]], *ids[140:149], table[ids[149:]]]

    # The table holds only one of these at a time, so they have to take turns.
    results = llm.generate([mixed(ids), mixed(other), table[ids[:100]], mixed(ids)], GREEDY)
    for prompt, result in zip((ids, other, ids[:100], ids), results, strict=True):
        assert_greedy(target, prompt, result)
    assert [result.cached_tokens for result in results] == [0, 64, 0, 128]
    assert results[0].prompt_token_ids[69:71] == [ids[69], -1]
    assert_pool_is_whole(llm)


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ([1, np.ones((2, 31))], {}, r"shape \[n, 32\], not \[2, 31\]"),
        (np.full((1, 32), np.nan), {}, "NaN"),
        (np.ones((129, 32)), {}, "max_prompt_vectors is 128"),
        ([-1, np.ones((2, 32))], {}, "token id -1"),
        (np.ones((2, 32)), {"prompt_logprobs": 0}, "prompt_logprobs"),
    ],
)
def test_bad_vectors_are_refused(llm, prompt, changes, message):
    with pytest.raises(SpecjaxError, match=message):
        llm.generate([prompt], dataclasses.replace(GREEDY, **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sliding_window": 0}, "sliding window is a positive integer"),
        ({"sliding_window": [4]}, "each of the 2 layers"),
        ({"sliding_window": []}, "is empty"),
        ({"attention_sinks": 4}, "need a sliding window"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype must be"),
        ({"max_loras": -1}, "max_loras must be"),
        ({"tensor_parallel_size": 2**20}, "JAX sees"),
    ],
)
def test_bad_settings_are_refused(target, options, message):
    with pytest.raises(SpecjaxError, match=message):
        LLM(target, **options)


@pytest.mark.slow
def test_a_row_with_a_control_can_join_one_without_and_scores_and_beams_see_the_window(llm, target):
    prompt = tokens(6, 200)
    plain = llm.submit(prompt, dataclasses.replace(GREEDY, max_tokens=300))
    [scored] = llm.generate([prompt], dataclasses.replace(GREEDY, logprobs=0, return_generation_logits=True))
    [[beam]] = llm.beam_search([prompt], BeamSearchParams(beam_width=1, max_tokens=20))
    assert_greedy(target, prompt, plain.results()[0])
    assert scored.generation_logits.argmax(axis=-1).tolist() == scored.token_ids == beam.token_ids
    assert_greedy(target, prompt, scored)


@pytest.mark.slow
def test_a_round_without_controls_keeps_the_cut_offs(llm):
    cut = SamplingParams(seed=1, max_tokens=40, top_k=6, top_p=0.7, min_p=0.1, ignore_eos=True)
    forms = cut, dataclasses.replace(cut, logprobs=0), SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    plain, full, uncut = (llm.generate([tokens(6, 20)], params)[0].token_ids for params in forms)
    assert plain == full != uncut


@pytest.mark.slow
@pytest.mark.parametrize("case", every_case(), ids=lambda case: case.name)
def test_all_three_under_every_drafter(case, tmp_path):
    target, drafter = case.build()
    target, ids = target.configured(max_positions=CONTEXT), [token % 4 for token in tokens(7, 330)]
    llm, merged = build(target, drafter), write_lora(tmp_path / "a", target, 0)
    llm._runner._group_size = 2
    llm.load_lora("a", tmp_path / "a")
    prompt = [*ids[:300], np.asarray(target.embed(np.array([ids[300:]])))[0]]
    params = [dataclasses.replace(GREEDY, lora=lora, max_tokens=150) for lora in ("a", None, None)]
    results = llm.generate([prompt, prompt, ids[:9]], params)
    for model, given, result in zip((merged, target, target), (ids, ids, ids[:9]), results, strict=True):
        assert_greedy(model, given, result)
    assert results[1].stats.accepted
    assert_pool_is_whole(llm)


@pytest.mark.slow
def test_a_target_that_drafts_for_itself_keeps_to_its_window(target):
    llm = LLM(target, DrafterConfig("self", depth=1), sliding_window=40, attention_sinks=2, adaptive=False)
    [result] = llm.generate([tokens(0, 100)], dataclasses.replace(GREEDY, max_tokens=101))
    assert result.stats.accepted == result.stats.drafted == 51
