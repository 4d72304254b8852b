"""The controls alone, against transformers' processors; scripts/golden/controls.py writes the file."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import SamplingParams
from specjax.decode import Sampling, Tree
from specjax.decode.rows import Rows
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.requests.output import Output
from specjax.engine.requests.request import Request

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "controls" / "processors.json").read_text())
VOCAB, EOS = 32, tuple(GOLDEN["eos_token_ids"])
OURS = {
    "sequence_bias": lambda value: {"logit_bias": {token: bias for [token], bias in value}},
    "suppress_tokens": lambda value: {"allowed_token_ids": sorted(set(range(VOCAB)) - set(value))},
    "min_new_tokens": lambda value: {"min_tokens": value},
    "bad_words_ids": lambda value: {"bad_words": value},
}


def row(prompt, output, **settings):
    params = SamplingParams(max_tokens=None, **settings)
    words, tokens = tuple(params.bad_words or ()), Output(params, EOS, None)
    tokens.tokens = output
    request = Request(prompt=prompt, params=params, seed=0, limit=600, output=tokens, stop_tokens=EOS, bad_words=words)
    return RequestEncoder(600, VOCAB, len(EOS)).row(request, 0)


@jax.jit
def shaped(row, drafts, count, logits):
    """At the end of a path of `count` drafts. Each has a sibling, which comes first and must not count."""
    rows = Rows.create(**row)
    tokens = jnp.concatenate([rows.newest, jnp.stack([(drafts + 1) % VOCAB, drafts], axis=1).ravel()])
    tree = Tree(tokens[None], jnp.array([[0, 0, 0, 2, 2, 4, 4]]), jnp.array([7]), max_depth=3)
    history = rows.history.through(tree)
    sampling = rows.sampling.replace(cutoffs=rows.controls.decay(rows.sampling.cutoffs, history))
    logits = rows.controls.shape(jnp.broadcast_to(logits, (1, 7, VOCAB)), history)
    return sampling.shaped(logits, jnp.ones(1, bool))[0, 2 * count], sampling.cutoffs.top_p[0, 2 * count]


def at_each_split(prompt, output, logits, **settings):
    """The last tokens of the output may be committed, or drafts."""
    for count in range(min(len(output), 3) + 1):
        committed, drafts = output[: len(output) - count], output[len(output) - count :]
        yield shaped(
            row(prompt, committed, **settings), np.int32(drafts + [0] * (3 - count)), count, np.float32(logits)
        )


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: f"{case['control']}-{case['value']}"[:40])
def test_each_control_gives_the_logits_of_transformers(case):
    settings = OURS.get(case["control"], lambda value: {case["control"]: value})(case["value"])
    for history, expected in zip(GOLDEN["histories"], case["logits"], strict=True):
        for logits, _ in at_each_split(**history, **settings):
            np.testing.assert_allclose(logits, expected, rtol=1e-6, atol=1e-6)


def test_presence_and_frequency_count_the_output_alone():
    expected = np.zeros(VOCAB)
    expected[[5, 9]] = -0.5 - 3 * 0.25, -0.5 - 0.25
    for logits, _ in at_each_split([5, 7], [5, 5, 9, 5], [0] * VOCAB, presence_penalty=0.5, frequency_penalty=0.25):
        np.testing.assert_array_equal(logits, expected)


def test_ngrams_are_found_on_both_sides_of_a_blocks_edge():
    for start in range(252, 258):
        prompt = [0] * start + [3, 4, 5] + [1] * 280
        for logits, _ in at_each_split(prompt, [3, 4], [0] * VOCAB, no_repeat_ngram_size=3):
            assert np.flatnonzero(np.isinf(logits)).tolist() == [5]


@pytest.mark.parametrize(
    ("output", "top_p"), [([], 0.8), ([1], 0.4), ([1, 1], 0.2), ([1] * 4, 0.15), ([1, 1, 9], 0.8), ([9, 1, 9, 1], 0.4)]
)
def test_top_p_decays_to_its_minimum_and_starts_again_after_the_reset_token(output, top_p):
    settings = {"top_p": 0.8, "top_p_decay": 0.5, "top_p_min": 0.15, "top_p_reset_token_id": 9}
    for _, found in at_each_split([9, 2], output, [0] * VOCAB, **settings):
        assert found == pytest.approx(top_p)


def test_choosing_gives_the_best_noisy_token_of_the_cut_distribution():
    random, rows = np.random.default_rng(0), 400
    logits = np.round(2 * random.standard_normal((rows, 3, 50)), 1).astype(np.float32)  # with ties
    logits[::5, :, ::2] = -np.inf
    choices = {
        "temperature": [0, 0.4, 3],
        "top_k": [0, 1, 7, 40],
        "top_p": [1e-6, 0.3, 0.9, 1],
        "min_p": [0, 0, 0.2, 1],
    }
    sampling = Sampling.create(rows, seed=np.arange(rows), **{k: random.choice(v, rows) for k, v in choices.items()})

    @jax.jit
    def both(sampling, logits):
        positions, everyone = jnp.tile(jnp.arange(3), (rows, 1)), jnp.ones(rows, bool)
        slow = sampling.noisy(sampling.shaped(logits, everyone), positions).argmax(axis=-1)
        return sampling.choose(logits, positions, everyone), slow

    np.testing.assert_array_equal(*both(sampling, logits))
