"""The recurrence against a node-by-node one in float64, on seeded trees."""

import jax
import numpy as np
import pytest

from specjax.decode.tree import Tree
from specjax.kernels.recurrent.scan import Steps, of_tokens, replay, scan_chain, scan_tree

BATCH, NODES, DEPTH = 6, 13, 4
HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM = 4, 2, 7, 5


def draw(seed, delta_rule):
    random = np.random.default_rng(seed)

    def normal(*shape):
        return random.normal(0, 0.4, (BATCH, *shape)).astype(np.float32)

    keys = [normal(NODES, KEY_HEADS, KEY_DIM) for _ in range(2)]
    decays, strengths = random.random((2, BATCH, NODES, HEADS), np.float32)
    steps = Steps(*keys, normal(NODES, HEADS, VALUE_DIM), decays, strengths if delta_rule else None)
    parents = np.maximum(np.arange(NODES) - random.integers(1, 5, (BATCH, NODES)), 0)
    return normal(HEADS, KEY_DIM, VALUE_DIM), steps, parents


def stepped(state, steps, row, path):
    state = state[row].astype(np.float64)
    for node in path:
        query, key = (np.repeat(x[row, node], HEADS // KEY_HEADS, axis=0) for x in (steps.queries, steps.keys))
        state = state * steps.decays[row, node][:, None, None]
        value = steps.values[row, node]
        if steps.strengths is not None:
            value = steps.strengths[row, node][:, None] * (value - np.einsum("hkv,hk->hv", state, key))
        state = state + np.einsum("hk,hv->hkv", key, value)
    return np.einsum("hkv,hk->hv", state, query)


def path_to(parents, node):
    return [0] if node == 0 else [*path_to(parents, parents[node]), node]


@pytest.mark.parametrize("delta_rule", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_node_has_the_bits_of_its_path_even_beside_nodes_that_are_too_deep(seed, delta_rule):
    state, steps, parents = draw(seed, delta_rule)
    lineage = Tree(parents, jax.numpy.asarray(parents), np.full(BATCH, NODES), DEPTH).lineage()
    outputs, updates = jax.jit(scan_tree)(state, steps, lineage)
    outputs = np.asarray(outputs)
    too_deep = 0
    for node in range(NODES):
        paths = [path_to(row, node) for row in parents]
        counts = np.array([len(path) for path in paths])
        nodes = np.array([path + [0] * (NODES - len(path)) for path in paths])
        chain, _, after = jax.device_get(jax.jit(scan_chain)(state, of_tokens(jax.device_put(steps), nodes), counts))
        replayed = np.asarray(jax.jit(replay)(state, of_tokens(updates, nodes), counts))
        too_deep += np.sum(counts > DEPTH + 1)
        for row in np.flatnonzero(counts <= DEPTH + 1):
            np.testing.assert_allclose(outputs[row, node], stepped(state, steps, row, paths[row]), atol=2e-6)
            np.testing.assert_array_equal(outputs[row, node], chain[row, counts[row] - 1])
            np.testing.assert_array_equal(replayed[row], after[row])
    assert too_deep
