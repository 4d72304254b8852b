"""Each family with the rest of specjax. tests/model/test_families.py has their logits."""

import dataclasses

import jax
import numpy as np
import pytest

from specjax import LLM, BeamSearchParams, DrafterConfig, SamplingParams, load_model
from specjax.decode.drafting.drafter import Plain
from specjax.decode.state import Pools
from specjax.engine.executor.speculation_levels import SpeculationLevels
from specjax.engine.setup import capacity
from specjax.model.adapters.prompt_vectors import with_vectors
from specjax.model.draft.dflash import random_dflash
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.medusa import random_medusa
from specjax.model.presets import preset_config
from specjax.model.registry import abstract_model
from specjax.pytree import size_of
from tests.decode.reference import logits_of
from tests.devices import pretend_device
from tests.engine.checks import assert_pool_is_whole
from tests.model.test_families import FOLDERS
from tests.tiny_loras import write_lora
from tests.tiny_models import blurred

UNLIKE_LLAMA = ("gemma3_text", "glm4", "phi3", "granite", "smollm3")
RECURRENT = ("qwen3_next", "mamba2", "nemotron_h")
SMALL = {"max_num_seqs": 1, "adaptive": False, "max_model_len": 200}
PROMPT = np.random.default_rng(0).integers(48, size=140).tolist()
GREEDY = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
DRAFTERS = {
    "model": lambda target: DrafterConfig(blurred(target, 0.02), depth=3, top_k=2),
    "sparse": lambda target: DrafterConfig("self", budget=256),
    "sparse model": lambda target: DrafterConfig(blurred(target, 0.02), budget=64),
    "snapkv": lambda target: DrafterConfig("self", budget=64, selection="snapkv"),
    "eagle1": lambda target: DrafterConfig(random_eagle(target.config, "float32", version=1), depth=2),
    "eagle3 and suffix": lambda target: DrafterConfig(random_eagle(target.config, "float32"), depth=2, lookup="suffix"),
    "medusa": lambda target: random_medusa(target.config, "float32"),
    "dflash": lambda target: random_dflash(target.config, "float32"),
}


def assert_greedy(model, result):
    logits = logits_of(model, np.array([result.prompt_token_ids + result.token_ids]))
    assert result.token_ids == logits[0, len(result.prompt_token_ids) - 1 : -1].argmax(axis=-1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize("name", UNLIKE_LLAMA)
def test_every_drafter_gives_the_targets_ids_cold_and_from_the_cache(name, kind):
    model = load_model(FOLDERS[name], "float32")
    llm = LLM(model, DRAFTERS[kind](model), **SMALL)
    for cached in (0, 128):
        [result] = llm.generate([PROMPT], GREEDY)
        assert_greedy(model, result)
        assert result.cached_tokens == cached and result.stats.drafted
        sees_what_the_target_sees = kind == "model" or (kind == "sparse" and not model.config.windows)
        assert result.stats.accepted > 10 or not sees_what_the_target_sees
    assert_pool_is_whole(llm)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention model", "eagle3 and suffix", "medusa", "dflash"])
@pytest.mark.parametrize("name", RECURRENT)
def test_every_drafter_that_applies_to_recurrent_layers(name, kind):
    model = load_model(FOLDERS[name], "float32")
    drafter = DRAFTERS[kind](model) if kind in DRAFTERS else DrafterConfig(FOLDERS["llama"], depth=2, top_k=6)
    llm = LLM(model, drafter, **SMALL)
    for cached in (0, 128):
        [result] = llm.generate([PROMPT], GREEDY)
        assert_greedy(model, result)
        assert result.cached_tokens == cached and result.stats.drafted
    assert_pool_is_whole(llm)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*UNLIKE_LLAMA, "gemma4", "gemma4_text"])
def test_lora_prompt_vectors_and_beams(name, tmp_path):
    model = load_model(FOLDERS[name], "float32")
    merged = write_lora(tmp_path / "a", model, 0)
    llm = LLM(model, max_loras=1, max_prompt_vectors=8, **SMALL | {"max_num_seqs": 3})
    llm.load_lora("a", tmp_path / "a")
    adapted, plain = llm.generate([PROMPT] * 2, [dataclasses.replace(GREEDY, lora="a"), GREEDY])
    assert_greedy(merged, adapted)
    assert adapted.token_ids != plain.token_ids

    vectors = np.asarray(model.embedding.lookup(np.array(PROMPT[-5:]), model.config.embedding_scale))
    [given] = llm.generate([[*PROMPT[:-5], vectors]], GREEDY)
    if name == "gemma4_text":  # whose layers also embed the token, which a vector lacks
        tokens = np.array([[*PROMPT[:-5], *range(48, 53), *given.token_ids]])
        expected = logits_of(with_vectors(model, vectors), tokens)[0, len(PROMPT) - 1 : -1].argmax(axis=-1)
        assert given.token_ids == expected.tolist()
    else:
        assert given.token_ids == plain.token_ids
    for beam in llm.beam_search([PROMPT], BeamSearchParams(beam_width=3, max_tokens=60, ignore_eos=True))[0]:
        logprobs = jax.nn.log_softmax(logits_of(model, np.array([PROMPT + beam.token_ids])))[0, len(PROMPT) - 1 :]
        assert beam.cumulative_logprob == pytest.approx(
            float(logprobs[np.arange(60), np.array(beam.token_ids)].sum()), abs=1e-3
        )


def test_longrope_keeps_its_short_factors_unless_a_longer_context_is_asked_for():
    for asked, expected in ((None, 256), (256, 256), (257, 257)):
        llm = LLM(FOLDERS["phi3"], max_model_len=asked)
        assert llm.max_model_len == expected
        assert llm._runner.speculator.target.config.rope.scaling.is_long == (expected > 256)


@pytest.mark.parametrize(("rows", "free"), [(1, 80e9), (64, 13e9)])
def test_gemma_3_27b_holds_a_row_of_128k_tokens_in_13_gb(rows, free, monkeypatch):
    pretend_device(monkeypatch, platform="gpu")
    monkeypatch.setattr(capacity, "_free_bytes", lambda *_: int(free))
    monkeypatch.setattr(capacity, "_working_bytes", lambda *_: 0)
    model = abstract_model(preset_config("gemma-3-27b"), "bfloat16")
    levels = SpeculationLevels(Plain(), rows, adaptive=False)
    plan = capacity.plan_capacity(model, levels, 131_072, None, None if rows == 1 else 1.0)
    pools = jax.eval_shape(lambda: Pools.laid_out(model, Plain(), plan.layout, plan.pages))
    assert plan.max_model_len == 131_072 and 11e9 < size_of(pools) < 13e9
