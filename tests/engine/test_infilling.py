"""The first ChatGLM-6B, whose prompt attends both ways. Its golden logits are from its publisher's code."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special

from specjax import (
    LLM,
    BeamSearchParams,
    CheckpointError,
    ConfigError,
    DrafterError,
    RequestError,
    SamplingParams,
    check_model,
    load_model,
    save_model,
    token_logprobs,
)
from specjax.cache.none import NoCache
from specjax.decode import generate
from specjax.model.loading.config import config_from_json
from specjax.model.loading.conversion import convert
from tests.engine.test_encoder_decoder import DRAFTERS

FOLDER = Path(__file__).parents[1] / "golden/chatglm-6b"
SETTINGS = json.loads((FOLDER / "config.json").read_text())
GOLDEN = dict(np.load(FOLDER / "expected.npz"))
START = SETTINGS["bos_token_id"]
END = [SETTINGS["gmask_token_id"], START]
SMALL = {"max_num_seqs": 2, "adaptive": False, "max_model_len": 256}
LOGITS = SamplingParams(temperature=0, max_tokens=1, return_generation_logits=True)
SAMPLED = SamplingParams(seed=0, max_tokens=80, ignore_eos=True)


@jax.jit
def logits_of(model, tokens):
    return model.logits(model(tokens, np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape), NoCache())[0])


def usual_prompt(length, seed=0):
    return [*np.random.default_rng(seed).integers(SETTINGS["mask_token_id"], size=length).tolist(), *END]


@pytest.fixture(scope="module")
def model():
    return load_model(FOLDER, "float32")


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, **SMALL)


def test_logits_match_the_publishers_also_when_converted_or_saved(model, tmp_path):
    copies = convert(FOLDER, tmp_path / "converted"), save_model(model, tmp_path / "saved")
    for each in (model, *(load_model(folder, "float32") for folder in copies)):
        np.testing.assert_allclose(logits_of(each, GOLDEN["tokens"]), GOLDEN["logits"], atol=3e-5, rtol=0)


def test_the_engine_matches_the_publishers_logits_at_the_start_of_an_answer_and_within_it(llm):
    rows = GOLDEN["tokens"].tolist()
    for lengths in ([row.index(START) + 1 for row in rows], [len(row) for row in rows]):
        results = llm.generate([row[:length] for row, length in zip(rows, lengths, strict=True)], LOGITS)
        for result, logits, length in zip(results, GOLDEN["logits"], lengths, strict=True):
            np.testing.assert_allclose(result.generation_logits[0], logits[length - 1], atol=3e-5, rtol=0)


def test_pages_are_shared_only_by_prompts_with_the_same_context(model, llm):
    first = usual_prompt(100)
    other = [*first[:-3], first[-3] ^ 1, *END]
    llm.pin_prefix(first)
    cold, warm = (llm.generate([other], LOGITS)[0] for _ in range(2))
    assert cold.cached_tokens == 0 < warm.cached_tokens
    for result in (cold, warm):
        np.testing.assert_allclose(result.generation_logits[0], logits_of(model, np.array([other]))[0, -1], atol=3e-5)
    assert llm.generate([first], LOGITS)[0].cached_tokens


@pytest.mark.parametrize("prompt", [[1, 2], [1, START], [1, END[0]], END[::-1]])
def test_a_prompt_without_a_blank_is_told_what_it_needs(model, llm, prompt):
    for call in (lambda: llm.generate([prompt]), lambda: token_logprobs(model, [prompt])):
        with pytest.raises(RequestError, match=r"45 \(\[gMASK\]\).*46 \(<sop>\)"):
            call()


def test_what_cannot_combine_is_refused_by_name(model, llm):
    with pytest.raises(RequestError, match="no prompt_logprobs"):
        llm.generate([END], SamplingParams(prompt_logprobs=0))
    with pytest.raises(ConfigError, match="sliding window"):
        LLM(model, sliding_window=8)
    with pytest.raises(DrafterError, match="cannot draft"):
        LLM(model, model, **SMALL)
    with pytest.raises(ConfigError, match="run it with LLM"):
        generate(model, np.array([END]), np.array([2]), max_tokens=1)


@pytest.mark.parametrize(
    "changes",
    [{"position_encoding_2d": False}, {"quantization_bit": 8}, {"pre_seq_len": 128}, {"gmask_token_id": 48}],
    ids=lambda changes: [*changes][-1],
)
def test_settings_that_are_not_computed_are_refused_by_name(changes):
    with pytest.raises(CheckpointError, match=[*changes][-1]):
        config_from_json(SETTINGS | changes)


@pytest.mark.slow
def test_check_model():
    report = check_model(FOLDER, **GOLDEN)
    assert {"golden logits", "plain steps", "trees", "cached prefix", "same bits"} <= report.errors.keys()


@pytest.mark.slow
def test_token_logprobs_match_the_publishers_and_are_nan_under_jit_without_a_blank(model):
    tokens = np.concatenate([GOLDEN["tokens"], np.zeros_like(GOLDEN["tokens"][:1])])
    found = jax.jit(token_logprobs)(model, tokens)
    logprobs = scipy.special.log_softmax(GOLDEN["logits"][:, :-1], axis=-1)
    np.testing.assert_allclose(found[:-1], np.take_along_axis(logprobs, tokens[:-1, 1:, None], -1)[..., 0], atol=3e-5)
    assert np.isnan(found[-1]).all()


@pytest.mark.slow
def test_a_context_longer_than_the_usual_chunks_attends_both_ways(model):
    prompt = usual_prompt(700)
    [result] = LLM(model, max_model_len=750, max_num_seqs=1).generate([prompt], LOGITS)
    np.testing.assert_allclose(result.generation_logits[0], logits_of(model, np.array([prompt]))[0, -1], atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sparse", "snapkv", "eagle3 and suffix", "medusa"])
def test_drafters_keep_the_texts_of_a_batch(model, llm, kind):
    prompts = [usual_prompt(70), GOLDEN["tokens"][1].tolist()]
    results = LLM(model, DRAFTERS[kind](model), **SMALL).generate(prompts, SAMPLED)
    for result, prompt in zip(results, prompts, strict=True):
        assert result.token_ids == llm.generate([prompt], SAMPLED)[0].token_ids and result.stats.drafted
        assert result.stats.accepted > 40 or kind != "sparse"


@pytest.mark.slow
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_preempted_request_keeps_its_text(model, llm, prefix_caching):
    prompts = [usual_prompt(70, seed) for seed in range(2)]
    params = dataclasses.replace(SAMPLED, max_tokens=160)
    tight = LLM(model, kv_cache_tokens=320, enable_prefix_caching=prefix_caching, **SMALL)
    found = [result.token_ids for result in tight.generate(prompts, params)]
    assert tight.metrics().preemptions and found == [result.token_ids for result in llm.generate(prompts, params)]


@pytest.mark.slow
def test_beams_have_the_logprobs_of_a_whole_pass(model, llm):
    prompt = GOLDEN["tokens"][1, :21].tolist()
    [beams] = llm.beam_search([prompt], BeamSearchParams(beam_width=2, n=2, max_tokens=8, ignore_eos=True))
    for beam in beams:
        expected = float(token_logprobs(model, [prompt + beam.token_ids])[0, len(prompt) - 1 :].sum())
        assert beam.cumulative_logprob == pytest.approx(expected, abs=1e-4)
