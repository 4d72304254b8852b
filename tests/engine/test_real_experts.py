"""A published mixture of experts against transformers' ids, which scripts/golden/granitemoe_ids.py writes."""

import dataclasses
import json
from pathlib import Path

import pytest

from specjax import LLM, SamplingParams, load_model
from specjax.model.presets import preset_config
from tests.engine.test_real_models import optimised_code  # noqa: F401

pytestmark = [pytest.mark.hub, pytest.mark.slow]

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "granitemoe_greedy.json").read_text())


@pytest.fixture(scope="module")
def model():
    return load_model(GOLDEN["model"], "float32")


def test_the_preset_equals_the_published_config(model):
    assert dataclasses.replace(model.config, eos_token_ids=()) == preset_config("granite-3.1-1b-a400m")


@pytest.mark.parametrize("drafter", [None, "suffix"])
def test_greedy_ids_equal_transformers(model, drafter):
    llm = LLM(model, drafter, adaptive=False, max_model_len=192, max_num_seqs=2)
    prompts, expected = ([record[key] for record in GOLDEN["records"]] for key in ("prompt_token_ids", "token_ids"))
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=GOLDEN["max_new_tokens"]))
    assert [result.token_ids for result in results] == expected
    assert (sum(result.stats.accepted for result in results) > 10) == (drafter is not None)
