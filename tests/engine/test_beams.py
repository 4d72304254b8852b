"""Beam search against transformers' beams; scripts/golden/beams.py writes them."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from specjax import load_model
from specjax.cache.layout import CacheLayout
from specjax.decode.beam.pages import pages_needed
from specjax.decode.drafting.drafter import Plain
from specjax.decode.state import Speculator
from specjax.engine.executor import beams
from specjax.engine.executor.dispatch import Flat
from specjax.engine.params.beam import BeamSearchParams
from specjax.engine.setup.capacity import Capacity
from specjax.engine.setup.weights import snapshot
from specjax.errors import GenerationError, RequestError
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool
from specjax.text.tokenizer import Tokenizer
from tests.engine.checks import one_table
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import byte_level

GOLDEN = Path(__file__).parents[1] / "golden"
TINY, SMOLLM2 = (json.loads((GOLDEN / "beams" / f"{name}.json").read_text())["records"] for name in ("tiny", "smollm2"))
CONTEXT, PAGES, SMALL_PAGE = 64, 48, 4
FOUR = BeamSearchParams(beam_width=4, max_tokens=6)


@pytest.fixture(scope="module")
def target():
    return snapshot(load_model(GOLDEN / "llama" / "plain"))


def poisoned_pool(target, pages=PAGES, page_size=SMALL_PAGE):
    shape = jax.eval_shape(lambda: target.create_pool(pages + 1, page_size)).data.shape
    return snapshot(Pool(np.full(shape, np.nan, np.float32)))


def search(target, prompt, params, eos_ids=(), pool=None, context=CONTEXT, tokenizer=None):
    pool = pool or poisoned_pool(target)
    capacity = one_table(target, context, 1, pool.data.shape[1] - 1)
    beams.check_fits(len(prompt), params, capacity, pool.page_size)
    found, [pool] = beams.search(flat(target), (pool,), prompt, params, eos_ids, capacity)
    return beams.results(found, prompt, params, eos_ids, tokenizer), pool


def flat(target):
    return Flat.of(Speculator(target, Plain(), "xla"))


def check(target, record, **options):
    params = BeamSearchParams(**record["params"])
    found, pool = search(target, record["prompt_token_ids"], params, record["eos_ids"], **options)
    assert [beam.token_ids for beam in found] == record["token_ids"], record
    assert [beam.score for beam in found] == pytest.approx(record["scores"], rel=1e-4, abs=1e-5)
    assert [beam.cumulative_logprob for beam in found] == pytest.approx(record["logprobs"], rel=1e-4, abs=1e-4)
    reasons = ["stop" if ids[-1] in record["eos_ids"] else "length" for ids in record["token_ids"]]
    assert [beam.finish_reason for beam in found] == reasons
    return pool


@pytest.mark.parametrize("width", [4, 6], ids=["one group", "three groups"])
def test_beams_equal_transformers_with_one_program_and_only_the_pages_counted(target, width):
    records, programs = [record for record in TINY if record["params"]["beam_width"] == width], set()
    assert len(records) > 50
    for record in records:
        pool = check(target, record)
        programs.add((beams._prefill._cache_size(), beams._search._cache_size()))
        needed = pages_needed(
            width, len(record["prompt_token_ids"]), record["params"]["max_tokens"], SMALL_PAGE, None, 1
        )
        assert np.isnan(np.asarray(pool.data)[:, 1 + needed :]).all()
    assert len(programs) == 1


def test_a_search_may_fill_the_pool_and_one_token_more_is_refused_with_the_pool_intact(target):
    prompt, params = list(range(17)), dataclasses.replace(FOUR, max_tokens=44)
    found, pool = search(target, prompt, params)
    assert [len(beam.token_ids) for beam in found] == [44] * 4
    assert np.isfinite(np.asarray(pool.data)[:, 1:]).all()
    with pytest.raises(RequestError, match=r"need a cache of 208 tokens, and it holds 192.*kv_cache_tokens"):
        search(target, prompt, dataclasses.replace(FOUR, max_tokens=45), pool=pool)
    assert search(target, prompt, params, pool=pool)[0] == found
    assert pool.data.is_deleted()


@pytest.mark.parametrize(("prompt_length", "sinks"), [(2, 0), (2, 5), (37, 5)])
def test_a_table_with_a_window_needs_only_a_ring_of_pages(prompt_length, sinks, monkeypatch):
    monkeypatch.setattr(beams, "_chunk", lambda: 8)
    model = snapshot(tiny_model(windows=(6, None), sinks=sinks))
    prompt, params = list(np.arange(prompt_length) % 32), dataclasses.replace(FOUR, max_tokens=26)
    layout = CacheLayout.sliding(model.cache_specs(), 0, drafter_has_pool=False)
    pages = tuple(pages_needed(4, 37, 26, SMALL_PAGE, window, 8) for window in layout.windows)
    assert pages[1] < 0.75 * pages[0]
    pools = jax.tree.map(lambda x: x * np.nan, layout.create_pools([count + 1 for count in pages], SMALL_PAGE))
    found, _ = beams.search(flat(model), pools, prompt, params, (), Capacity(CONTEXT, 1, layout, pages, pages))
    expected, _ = search(model, prompt, params)
    assert [beam.token_ids for beam in beams.results(found, prompt, params, (), None)] == [
        beam.token_ids for beam in expected
    ]


def test_the_context_cuts_beams_short(target):
    found, _ = search(target, [5] * (CONTEXT - 2), FOUR)
    assert found == search(target, [5] * (CONTEXT - 2), dataclasses.replace(FOUR, max_tokens=2))[0]
    with pytest.raises(RequestError, match="context holds 64"):
        search(target, [5] * CONTEXT, FOUR)


def test_n_ignore_eos_and_text(target):
    hf_tokenizer, prompt = byte_level(), [9, 8, 7]
    plain, _ = search(target, prompt, FOUR)
    eos_ids = plain[0].token_ids[2:3]
    assert search(target, prompt, dataclasses.replace(FOUR, n=2, ignore_eos=True), eos_ids)[0] == plain[:2]

    found, _ = search(target, prompt, FOUR, eos_ids, tokenizer=Tokenizer(hf_tokenizer))
    assert "stop" in {beam.finish_reason for beam in found}
    for beam in found:
        spoken = [token for token in beam.token_ids if token not in eos_ids]
        assert beam.text == hf_tokenizer.backend_tokenizer.decode(spoken)


def test_logits_that_are_not_finite_are_an_error(target):
    broken = snapshot(jax.tree.map(lambda array: np.full_like(array, np.nan), target))
    with pytest.raises(GenerationError, match="NaN or infinite"):
        search(broken, [1, 2], FOUR)


def test_the_loop_never_copies_the_pool(target):
    pool, settings = poisoned_pool(target), beams._settings(FOUR, 6, (), target.config.vocab_size)
    program = beams._search.lower(
        flat(target),
        (pool,),
        np.zeros(CONTEXT, np.int32),
        np.int32(1),
        settings,
        CacheLayout.whole(target.cache_specs()),
        8,
    ).compile()
    copied = re.findall(r"= f32\[([\d,]+)\]\S* copy\(", program.as_text())
    assert pool.data.size not in [np.prod([int(size) for size in shape.split(",")]) for shape in copied]
    assert program.memory_analysis().alias_size_in_bytes == pool.data.nbytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beam_width": 0}, "beam_width must be an integer from 1 to 256"),
        ({"beam_width": 2.0}, "beam_width"),
        ({"max_tokens": 0}, "max_tokens must be an integer of at least 1"),
        ({"n": 5}, "n must be an integer from 1 to beam_width, 4"),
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
    target = snapshot(load_model("HuggingFaceTB/SmolLM2-135M-Instruct", "float32"))
    for record in SMOLLM2:
        check(target, record, pool=poisoned_pool(target, 8, PAGE_SIZE), context=128)
