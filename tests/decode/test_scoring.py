"""`token_logprobs`. tests/engine/test_same_bits.py compares its bits with decoding's."""

import re
import runpy

import jax
import numpy as np
import pytest

from specjax import RequestError, load_model, token_logprobs
from tests.decode.reference import logits_of
from tests.docs.pages import ROOT
from tests.model.test_families import FOLDERS
from tests.tiny_models import tiny_model


def chosen(logits, tokens):
    return jax.numpy.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], axis=-1)[..., 0]


def test_values_match_transformers_and_gradients_a_dense_pass_through_windows():
    model = load_model(FOLDERS["gemma3_text"], "float32")
    golden = np.load(FOLDERS["gemma3_text"] / "expected.npz")
    tokens = golden["tokens"]
    np.testing.assert_allclose(token_logprobs(model, tokens), chosen(golden["logits"], tokens), atol=5e-5)

    found = jax.jit(jax.grad(lambda model: token_logprobs(model, tokens).sum()))(model)
    expected = jax.jit(jax.grad(lambda model: chosen(logits_of(model, tokens), tokens).sum()))(model)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


def test_gradients_in_bfloat16_follow_those_in_float32():
    model, tokens = tiny_model(qk_norm=True), np.random.default_rng(0).integers(32, size=(2, 20))

    def total(model, dtype):
        return token_logprobs(jax.tree.map(lambda x: x.astype(dtype), model), tokens).sum()

    half, full = (jax.jit(jax.grad(total), static_argnums=1)(model, dtype) for dtype in ("bfloat16", "float32"))
    for ours, theirs in zip(jax.tree.leaves(half), jax.tree.leaves(full), strict=True):
        assert np.linalg.norm(ours - theirs) < 0.2 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2], "shape"),
        ([[1]], "shape"),
        ([[1.0, 2]], "integers"),
        ([[1, -1]], "pad with"),
        ([[1] * 2049], "positions"),
    ],
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(RequestError, match=message):
        token_logprobs(tiny_model(), tokens)


def test_a_traced_id_outside_the_vocabulary_gives_nan_from_there_on():
    found = jax.jit(token_logprobs)(tiny_model(), np.array([[1, 2, 3, -1, 4], [1, 2, 3, 4, 5]]))
    assert np.isnan(found).tolist() == [[False, False, True, True], [False] * 4]


def test_the_grpo_example_learns_with_no_gap_between_rollout_and_training(capsys):
    runpy.run_path(str(ROOT / "examples/grpo.py"))
    rewards, gaps = np.array(re.findall(r"reward ([\d.]+),.* (\S+)\n", capsys.readouterr().out), float).T
    assert rewards[0] < 0.6 and rewards[-1] > 0.9 and not gaps.any()
