"""Each rule's samples against the exact probabilities of every three-token continuation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from specjax.decode import (
    DraftModel,
    DynamicTree,
    Rejection,
    Sampling,
    SharedNoise,
    Simulated,
    StaticTree,
    Threshold,
    Tree,
    Typical,
    create_pools,
    jit_generate,
)
from specjax.decode.rows import Rows
from tests.decode.reference import logits_of, shaped_probabilities
from tests.tiny_models import blurred, tiny_model

VOCAB, SAMPLES, PROMPT = 6, 6000, [3, 1]
SETTINGS = {"temperature": 1.6, "top_k": 5, "top_p": 0.92}
CHAIN, TREE = StaticTree.chain(2), StaticTree([[0], [1], [2], [0, 0], [0, 1], [1, 0]])
TARGET = tiny_model(vocab_size=VOCAB, num_layers=1)


def exact_probabilities():
    endings = np.array(list(itertools.product(range(VOCAB), repeat=3)))
    logits = logits_of(TARGET, np.hstack([np.tile(PROMPT, (len(endings), 1)), endings]))[:, len(PROMPT) - 1 : -1]
    return np.take_along_axis(shaped_probabilities(logits, **SETTINGS), endings[..., None], axis=-1).prod(axis=(1, 2))


def p_value(rule, shape):
    drafter = DraftModel(shape, blurred(TARGET, 0.6))
    generation = jit_generate(
        TARGET,
        np.tile(PROMPT, (SAMPLES, 1)),
        np.full(SAMPLES, len(PROMPT)),
        max_tokens=3,
        drafter=drafter,
        acceptance=rule,
        sampling=Sampling.create(SAMPLES, seed=np.arange(SAMPLES), **SETTINGS),
        pools=create_pools(TARGET, drafter, batch=SAMPLES, max_length=5, page_size=16),
    )
    # Both outcomes must be common, or the test would say nothing of one of them.
    assert np.mean(generation.counts.accepted) / 2 > 0.2 and np.mean(generation.counts.rounds > 1) > 0.05

    observed = np.bincount(np.asarray(generation.tokens) @ VOCAB ** np.arange(2, -1, -1), minlength=VOCAB**3)
    expected = exact_probabilities() * SAMPLES
    assert not observed[expected == 0].any()
    rare = expected < 5
    observed, expected = (np.append(counts[~rare], counts[rare].sum()) for counts in (observed, expected))
    return scipy.stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        pytest.param(SharedNoise(), CHAIN, id="shared-noise-chain", marks=pytest.mark.slow),
        pytest.param(SharedNoise(), DynamicTree(depth=2, top_k=3, size=6), id="shared-noise-tree"),
        pytest.param(Rejection(), CHAIN, id="rejection-chain", marks=pytest.mark.slow),
        pytest.param(Rejection(), TREE, id="rejection-tree"),
        pytest.param(Threshold(single=1, accumulated=1), TREE, id="threshold-at-one", marks=pytest.mark.slow),
    ],
)
def test_a_lossless_rule_keeps_the_distribution(rule, shape):
    assert p_value(rule, shape) > 0.001


def test_a_biased_rule_fails_the_same_test():
    assert p_value(Threshold(accumulated=0.7), CHAIN) < 1e-6


def apply(rule, probabilities, temperature=1.0, rows=1):
    """Run a rule on a root with the children 0 and 1, each of which has the child 2."""

    @jax.jit
    def run():
        ones = jnp.ones(rows, jnp.int32)
        sampling = Sampling.create(rows, temperature=temperature, seed=jnp.arange(rows))
        logits = jnp.broadcast_to(jnp.log(jnp.array(probabilities)), (rows, 5, 4))
        tokens, parents = (jnp.tile(jnp.array(x), (rows, 1)) for x in ([3, 0, 1, 2, 2], [0, 0, 0, 1, 2]))
        tree = Tree(tokens, parents, 5 * ones, max_depth=2, drawn_from=jnp.zeros_like(logits))
        batch = Rows.create(ones[:, None], ones, 9 * ones, -ones[:, None], sampling, ones)
        return rule(tree, logits, batch)

    path = jax.device_get(run())
    return [(path.nodes[row, :n].tolist(), path.tokens[row, :n].tolist()) for row, n in enumerate(path.length)]


@pytest.mark.parametrize("rule", [SharedNoise(), Rejection(), Threshold(0.1, 0.1), Typical()], ids=repr)
def test_greedy_rows_get_the_greedy_path_under_every_rule(rule):
    probabilities = [[0.3, 0.4, 0.2, 0.1], [0.1, 0.2, 0.4, 0.3], [0.1, 0.2, 0.3, 0.4]] + [[0.4, 0.3, 0.2, 0.1]] * 2
    assert apply(rule, probabilities, temperature=0) == [([0, 2], [1, 3])]


def test_the_single_threshold_accepts_outright():
    paths = apply(Threshold(single=0.25), [[0.3, 0.4, 0.26, 0.04]] * 5, rows=50)
    assert all(nodes == [0, 1, 3] for nodes, _ in paths)


@pytest.mark.parametrize(("last", "nodes"), [(0.1, [0, 2, 4]), (0.08, [0, 1, 3])])
def test_typical_acceptance_takes_the_longest_path_and_then_the_likeliest(last, nodes):
    # The entropies are near 1.2, where alpha * exp(-entropy) is just above the threshold of 0.09.
    probabilities = [[0.1, 0.6, 0.2, 0.1], [0.6, 0.1, 0.2, 0.1], [0.6, 0.2, last, 0.2 - last]] + [[0.25] * 4] * 2
    assert apply(Typical(), probabilities)[0][0] == nodes


def test_a_simulated_length_is_met_on_average_by_a_path_that_must_be_moved():
    paths = apply(Simulated(2.25), [[0.25] * 4] * 5, rows=2000)
    assert {tuple(nodes) for nodes, _ in paths} == {(0, 3), (0, 3, 4)}
    assert np.mean([len(nodes) for nodes, _ in paths]) == pytest.approx(2.25, abs=0.04)
