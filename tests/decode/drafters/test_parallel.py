import heapq

import jax
import numpy as np
import pytest

from specjax.decode.drafting.parallel import best_first


def likeliest_paths(log_probs, count):
    frontier, found = [(0.0, ())], []
    while len(found) <= count:
        cost, path = heapq.heappop(frontier)
        found.append(path)
        for rank, log_prob in enumerate(log_probs[len(path)] if len(path) < len(log_probs) else ()):
            heapq.heappush(frontier, (cost - log_prob, (*path, rank)))
    return found


def paths_of(tree, row):
    paths = [()]
    for parent, token in zip(tree.parents[row, 1:], tree.tokens[row, 1:], strict=True):
        paths.append((*paths[parent], int(token)))
    return paths


@pytest.mark.parametrize(("depth", "branching", "size"), [(5, 8, 30), (3, 2, 11)])
def test_best_first_is_exact(depth, branching, size):
    """From flat distributions, which make a bush, to sharp ones, which make a chain. In the last row all paths tie."""
    logits = np.random.default_rng(0).normal(size=(64, depth, 12)) * np.geomspace(0.1, 8, 64)[:, None, None]
    log_probs = -np.sort(np.log(np.exp(logits).sum(axis=-1, keepdims=True)) - logits)[..., :branching]
    log_probs[-1] = 0
    ranks = np.broadcast_to(np.arange(branching), log_probs.shape)

    tree = jax.device_get(jax.jit(best_first, static_argnums=3)(np.zeros(64, int), ranks, log_probs, size))

    for row in range(63):
        assert set(paths_of(tree, row)) == set(likeliest_paths(log_probs[row], size - 1))
    assert len(set(paths_of(tree, 63))) == size
