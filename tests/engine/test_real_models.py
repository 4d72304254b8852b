"""SmolLM2 against the ids that transformers gave; scripts/make_reference_ids.py writes them."""

import functools
import json
from pathlib import Path

import jax
import pytest

from specjax import LLM, DrafterConfig, SamplingParams, load_model

pytestmark = pytest.mark.hub

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "smollm2_greedy.json").read_text())
GREEDY = SamplingParams(temperature=0, max_tokens=GOLDEN["max_new_tokens"])
DRAFTERS = {"plain": None, "ngram": "ngram", "chain": {"depth": 4}, "tree": {"depth": 3, "top_k": 2}}

weights = functools.cache(lambda name: load_model(name, "float32"))


@pytest.fixture(autouse=True, scope="module")
def optimised_code():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    weights.cache_clear()


def records(model):
    return [record for record in GOLDEN["records"] if record["model"] == model]


def test_text_in_text_out_from_a_hub_id():
    llm = LLM(SMALL, "ngram", adaptive=False, max_model_len=256, max_num_seqs=1)
    chosen = [record for record in records(SMALL) if len(record["prompt_token_ids"]) <= 64]
    for record in (next(r for r in chosen if r["chat"]), next(r for r in chosen if not r["chat"])):
        if record["chat"]:
            result = llm.chat([{"role": "user", "content": record["prompt"]}], GREEDY)
        else:
            [result] = llm.generate(record["prompt"], GREEDY)
        assert result.prompt_token_ids == record["prompt_token_ids"]
        assert result.token_ids == record["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("model", [SMALL, LARGE])
def test_greedy_ids_equal_transformers_alone_and_in_a_batch(model, drafter):
    spec = DRAFTERS[drafter]
    spec = DrafterConfig(weights(SMALL), **spec) if isinstance(spec, dict) else spec
    llm = LLM(weights(model), spec, adaptive=False, max_model_len=320, max_num_seqs=4)
    prompts, expected = ([record[key] for record in records(model)] for key in ("prompt_token_ids", "token_ids"))
    assert len(prompts) == 20

    assert [result.token_ids for result in llm.generate(prompts, GREEDY)] == expected
    alone = [llm.generate([prompt], GREEDY)[0] for prompt in prompts]
    assert [result.token_ids for result in alone] == expected
    assert (sum(result.stats.accepted for result in alone) > 100) == (drafter != "plain")
