"""The kernel that ranks a level of a tree, against sorting. Without a card it runs in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from specjax import decode
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafting import grow, level
from specjax.decode.drafting.shapes import DynamicTree
from specjax.decode.sampling.vocabulary import Vocabulary
from tests import sm80
from tests.tiny_models import tiny_model

SIZE = 1500
CLOSE = {"rtol": 2**-12, "atol": 5e-3}  # a score loses its last 10 bits, and so does a logit


def ranked(width, logits, log_probs):
    vocabulary = Vocabulary(3 * jnp.arange(SIZE))
    return level.offered(DynamicTree.create(2, width), 1, logits, log_probs, vocabulary, sm80.BACKEND)


def check(batch, nodes, width):
    random = np.random.default_rng(width)
    logits = np.full((batch, nodes, SIZE), np.finfo(np.float32).min)
    for own in logits.reshape(-1, SIZE):  # one token of each group, with logits that are well apart
        own[np.arange(400) + 512 * random.integers(3, size=400)] = random.permutation(400) / 16 - 15
    log_probs = -random.exponential(2, (batch, nodes)).astype(np.float32)
    log_probs[:, 1:2] = -np.inf
    run = jax.jit(ranked, static_argnums=0)
    assert "name=rank_level" in str(run.trace(width, logits, log_probs).jaxpr)
    offered, chosen = jax.device_get(run(width, logits, log_probs))

    best = np.argsort(-logits)[..., :width]
    wanted = np.full((batch, width, width), -np.inf)
    own = scipy.special.log_softmax(logits.astype(np.float64), axis=-1)
    wanted[:, :nodes] = log_probs[..., None] + np.take_along_axis(own, best, axis=-1)
    np.testing.assert_array_equal(offered.tokens.reshape(wanted.shape)[:, :nodes], 3 * best)
    np.testing.assert_allclose(offered.log_probs.reshape(wanted.shape), wanted, **CLOSE)
    numbers = np.argsort(-offered.log_probs, kind="stable")[:, :width]
    np.testing.assert_array_equal(chosen.numbers[:, :width], numbers)
    np.testing.assert_array_equal(chosen.log_probs[:, :width], np.take_along_axis(offered.log_probs, numbers, axis=1))


@pytest.mark.parametrize("nodes", [1, 5])
def test_it_finds_the_best_children_and_the_best_of_those(nodes):
    with sm80.running():
        check(2, nodes, 5)


@sm80.ON_A_CARD
@pytest.mark.parametrize(("nodes", "width"), [(1, 10), (2, 2), (10, 10), (32, 32)])
def test_it_does_so_on_a_card(nodes, width):
    check(9, nodes, width)


def test_a_tree_that_grows_by_it_is_the_one_that_sorting_gives(monkeypatch):
    model = tiny_model(vocab_size=SIZE)

    def first_tree():
        jax.clear_caches()
        drafter = DraftModel(model=model, shape=DynamicTree(3, 3, 12))
        return next(iter(decode.step_rounds(model, [[1, 2, 3]], max_tokens=8, drafter=drafter))).drafts(0)

    wanted = first_tree()
    monkeypatch.setattr(level, "best_of_groups", lambda x: jax.lax.top_k(x, 1024))  # so that no token is missed
    monkeypatch.setattr(grow, "offered", lambda *given: level.offered(*given[:-1], sm80.BACKEND))
    with sm80.running():
        found = first_tree()
    jax.clear_caches()
    assert found == wanted and max(map(len, found)) > 1


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_it_lowers(card, monkeypatch):
    with sm80.lowering_for(card, monkeypatch) as modules:
        traced = jax.jit(ranked, static_argnums=0).trace(10, jnp.zeros((2, 10, SIZE)), jnp.zeros((2, 32)))
        traced.lower(lowering_platforms=("cuda",))
    assert len(modules) == 1
