"""Beam search against transformers' beams; scripts/golden/beams.py and beam_controls.py write them."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from specjax import LLM, BeamSearchParams, load_model
from specjax.engine.executor import beams
from specjax.errors import GenerationError, RequestError
from specjax.pytree import to_words
from tests.engine.checks import assert_pool_is_whole, no_compiling

GOLDEN = Path(__file__).parents[1] / "golden"
FOUR = BeamSearchParams(beam_width=4, max_tokens=6)


def records(name):
    return json.loads((GOLDEN / "beams" / f"{name}.json").read_text())["records"]


@pytest.fixture(scope="module")
def target():
    return load_model(GOLDEN / "llama" / "plain")


@pytest.fixture(scope="module")
def engine(target):
    llm = LLM(target, max_num_seqs=4, kv_cache_tokens=24 * 64)
    llm._runner.levels.bucket = lambda rows: 4  # one program in place of two
    return llm


@pytest.fixture
def llm(engine):
    yield engine
    assert_pool_is_whole(engine)


def params_of(record):
    settings = record["params"] | {"logit_bias": dict(record["params"].get("logit_bias", ()))}
    return BeamSearchParams(**settings, ignore_eos=True, stop_token_ids=record["eos_ids"])


def check(llm, searches):
    """All at once."""
    found = llm.beam_search([each["prompt_token_ids"] for each in searches], list(map(params_of, searches)))
    for record, best in zip(searches, found, strict=True):
        assert [beam.token_ids for beam in best] == record["token_ids"], record
        assert [beam.score for beam in best] == pytest.approx(record["scores"], rel=1e-4, abs=1e-5)
        totals = record.get("logprobs") or list(map(sum, record["token_logprobs"]))
        assert [beam.cumulative_logprob for beam in best] == pytest.approx(totals, rel=1e-4, abs=1e-4)
        reasons = ["stop" if ids[-1] in record["eos_ids"] else "length" for ids in record["token_ids"]]
        assert [beam.finish_reason for beam in best] == record.get("finish_reasons", reasons)
        for beam, expected in zip(best, record.get("token_logprobs", ()), strict=False):
            assert [entry.logprob for entry in beam.logprobs] == pytest.approx(expected, abs=1e-4)


def test_beams_with_and_without_groups_equal_transformers(llm):
    assert len(records("tiny")) == 145
    check(llm, records("tiny"))


def test_beams_under_the_controls_equal_transformers_and_no_setting_compiles(llm):
    llm.beam_search([[1]], FOUR)
    assert len(records("tiny_controls")) == 60
    with no_compiling():
        check(llm, records("tiny_controls"))


def test_the_context_cuts_beams_short(llm):
    prompt = [5] * (llm.max_model_len - 2)
    limits = [dataclasses.replace(FOUR, max_tokens=most) for most in (2, 6, None)]
    short, long, endless = llm.beam_search([prompt] * 3, limits)
    assert [len(beam.token_ids) for beam in short] == [2] * 4
    assert short == long == endless
    with pytest.raises(RequestError, match="context holds 64"):
        llm.beam_search([[5] * 64], FOUR)


def test_n_keeps_the_best(llm):
    every, two = llm.beam_search([[9, 8, 7]] * 2, [FOUR, dataclasses.replace(FOUR, n=2)])
    assert len(every) == 4
    assert two == every[:2]


def test_logits_that_are_not_finite_are_an_error(target):
    broken = LLM(
        jax.tree.map(lambda array: np.full_like(array, np.nan), target), max_num_seqs=4, kv_cache_tokens=24 * 64
    )
    broken._runner.levels.bucket = lambda rows: 4
    with pytest.raises(GenerationError, match="NaN or infinite"):
        broken.beam_search([[1, 2]], FOUR)
    assert_pool_is_whole(broken)


def test_the_loop_never_copies_the_pool(llm):
    runner = llm._runner
    words = jax.device_put(to_words(runner._blank_search(4)), runner.device.fsm_table.sharding)
    program = beams.search.lower(*runner._search_arguments([words], (), 4, 4, 0, ())).compile()
    [pool] = runner.device.state.pools
    copied = re.findall(r"= f32\[([\d,]+)\]\S* copy\(", program.as_text())
    assert pool.data.size not in [np.prod([int(size) for size in shape.split(",")]) for shape in copied]
    assert program.memory_analysis().alias_size_in_bytes >= pool.data.nbytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beam_width": 0}, "beam_width must be an integer from 1 to 256"),
        ({"beam_width": 2.0}, "beam_width"),
        ({"max_tokens": 0}, "max_tokens must be an integer of at least 1"),
        ({"n": 5}, "n must be an integer from 1 to beam_width, 4"),
        ({"min_tokens": 7}, "min_tokens must be at most max_tokens"),
        ({"ignore_eos": 1}, "ignore_eos"),
        ({"length_penalty": float("nan")}, "length_penalty must be a number from -5 to 5"),
        ({"early_stopping": "always"}, "early_stopping"),
        ({"num_beam_groups": 3, "diversity_penalty": 1}, "num_beam_groups must be .* divides"),
        ({"num_beam_groups": 2}, "diversity_penalty must be above 0"),
        ({"num_beam_groups": 2, "diversity_penalty": -1}, "diversity_penalty must be a number from 0"),
        ({"diversity_penalty": 1}, "diversity_penalty must be 0 unless"),
    ],
)
def test_a_bad_setting_is_refused_by_name(changes, message):
    with pytest.raises(RequestError, match=message):
        dataclasses.replace(FOUR, **changes)


def test_the_settings_need_no_jax():
    code = "import sys, specjax.engine.params.beam; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_beams_equal_transformers():
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_model_len=128, max_num_seqs=4)
    check(llm, records("smollm2") + records("smollm2_controls"))
