"""The kernel that ranks a level of a tree, against sorting. Without a card it runs in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from specjax.decode.drafting.level import offered
from specjax.decode.drafting.shapes import DynamicTree
from specjax.decode.sampling.vocabulary import Vocabulary
from tests import sm80

SIZE = 1500
CLOSE = {"rtol": 2**-12, "atol": 5e-3}  # a score loses its last 10 bits, and so does a logit


def ranked(width, logits, log_probs):
    vocabulary = Vocabulary(3 * jnp.arange(SIZE))
    return offered(DynamicTree.create(2, width), 1, logits, log_probs, vocabulary, sm80.BACKEND)


def check(batch, nodes, width):
    random = np.random.default_rng(width)
    logits = np.full((batch, nodes, SIZE), np.finfo(np.float32).min)
    for own in logits.reshape(-1, SIZE):  # one token of each group, with logits that are well apart
        own[np.arange(400) + 512 * random.integers(3, size=400)] = random.permutation(400) / 16 - 15
    log_probs = -random.exponential(2, (batch, nodes)).astype(np.float32)
    log_probs[:, 1:2] = -np.inf
    run = jax.jit(ranked, static_argnums=0)
    assert "name=rank_level" in str(run.trace(width, logits, log_probs).jaxpr)
    level, chosen = jax.device_get(run(width, logits, log_probs))

    best = np.argsort(-logits)[..., :width]
    wanted = np.full((batch, width, width), -np.inf)
    own = scipy.special.log_softmax(logits.astype(np.float64), axis=-1)
    wanted[:, :nodes] = log_probs[..., None] + np.take_along_axis(own, best, axis=-1)
    np.testing.assert_array_equal(level.tokens.reshape(wanted.shape)[:, :nodes], 3 * best)
    np.testing.assert_allclose(level.log_probs.reshape(wanted.shape), wanted, **CLOSE)
    numbers = np.argsort(-level.log_probs, kind="stable")[:, :width]
    np.testing.assert_array_equal(chosen.numbers[:, :width], numbers)
    np.testing.assert_array_equal(chosen.log_probs[:, :width], np.take_along_axis(level.log_probs, numbers, axis=1))


@pytest.mark.parametrize("nodes", [1, 5])
def test_it_finds_the_best_children_and_the_best_of_those(nodes):
    with sm80.running():
        check(2, nodes, 5)


@sm80.ON_A_CARD
@pytest.mark.parametrize(("nodes", "width"), [(1, 10), (2, 2), (10, 10), (32, 32)])
def test_it_does_so_on_a_card(nodes, width):
    check(9, nodes, width)


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_it_lowers(card, monkeypatch):
    with sm80.lowering_for(card, monkeypatch) as modules:
        traced = jax.jit(ranked, static_argnums=0).trace(10, jnp.zeros((2, 10, SIZE)), jnp.zeros((2, 32)))
        traced.lower(lowering_platforms=("cuda",))
    assert len(modules) == 1
