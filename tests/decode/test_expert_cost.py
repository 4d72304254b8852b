"""Pruning trees by what their nodes cost in experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode.drafting.expert_cost import ExpertCost, pruned
from specjax.decode.tree import Tree
from specjax.model.presets import preset_config
from specjax.model.registry import abstract_model

A3B = ExpertCost.of(abstract_model(preset_config("qwen3-30b-a3b"), "bfloat16"))


def paths(tree, row):
    found = [()]
    for node in range(1, tree.live[row]):
        found.append((*found[tree.parents[row, node]], int(tree.tokens[row, node])))
    return found


def random_tree(seed, batch, size=16):
    random = np.random.default_rng(seed)
    parents = (np.arange(size) * random.random((batch, size))).astype(np.int32)
    chances = np.ones((batch, size), np.float32)
    for node in range(1, size):
        chances[:, node] = chances[np.arange(batch), parents[:, node]] * random.random(batch)
    tokens = np.tile(np.arange(size), (batch, 1))
    return Tree(tokens, parents, random.integers(size // 2, size + 1, batch), size - 1, chances=chances)


def test_the_cost_follows_the_models_shape():
    assert ExpertCost.of(abstract_model(preset_config("llama-68m"), "bfloat16")) is None
    assert A3B(jnp.array([1])) == pytest.approx(2 * 3.04e9, rel=0.01)  # its active weights but for the embedding
    woken = 128 * (A3B(jnp.array([[2], [4], [8]])) - A3B.fixed) / A3B.experts
    np.testing.assert_allclose(woken, [12, 18, 26], atol=0.5)


@pytest.mark.parametrize("seed", range(5))
def test_the_likeliest_paths_are_kept_whole_and_are_worth_more_for_a_byte(seed):
    tree = random_tree(seed, batch=2)
    cut = jax.device_get(jax.jit(pruned, static_argnums=2)(tree, np.ones(2, bool), A3B))

    def worth(tree):
        return sum(tree.chances[row, : tree.live[row]].sum() for row in range(2)) / A3B(jnp.asarray(tree.live))

    least = min(cut.chances[row, : cut.live[row]].min() for row in range(2))
    for row in range(2):
        assert paths(cut, row) == [
            path for node, path in enumerate(paths(tree, row)) if tree.chances[row, node] >= least
        ]
    assert worth(cut) > worth(tree) and worth(cut) >= worth(tree.replace(live=np.ones(2, int)))


def test_a_batch_that_wakes_every_expert_anyway_keeps_its_trees_and_stopped_rows_do_not_count():
    tree = random_tree(0, batch=256)
    prune = jax.jit(pruned, static_argnums=2)
    assert (prune(tree, np.ones(256, bool), A3B).live == tree.live).all()
    assert prune(tree, np.arange(256) == 0, A3B).live[0] < tree.live[0]
