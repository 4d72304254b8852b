import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import DynamicTree, Sampling, StaticTree
from specjax.decode.drafting.drafter import Context
from specjax.decode.drafting.shortlist import best_of_buckets
from specjax.decode.drafting.successors import Candidates, tree_from_successors
from specjax.decode.rows import Rows
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.model.parallel.mesh import AXIS
from tests.decode.drafters.test_parallel import paths_of
from tests.tiny_models import tiny_model

ROWS, DEPTH, COUNT, VOCABULARY, ROOT = 32, 4, 10, 32, 7
RANDOM = np.random.default_rng(0)
# From flat distributions, which make a bush, to sharp ones, which make a chain.
SHARPNESS = np.geomspace(0.1, 6, ROWS, dtype=np.float32)[:, None, None]
TOKENS = RANDOM.random((ROWS, DEPTH, VOCABULARY)).argsort()[..., :COUNT]
LOGITS = RANDOM.standard_normal((ROWS, DEPTH, COUNT), np.float32) * SHARPNESS
BY_PARENT, BY_PATH = RANDOM.standard_normal((2, ROWS, VOCABULARY, COUNT), np.float32) * SHARPNESS


def draft(shape):
    """A node's logits depend on its token, and on the sum of its ancestors' tokens, which it carries."""

    def correct(level, parents, carried):
        rows = jnp.arange(ROWS)[:, None]
        correction = jnp.asarray(BY_PARENT)[rows, parents] + jnp.asarray(BY_PATH)[rows, carried[..., 0] % VOCABULARY]
        return correction, carried + parents[..., None]

    @jax.jit
    def run(target):
        ones = jnp.ones(ROWS, int)
        prompts = jnp.full((ROWS, 2), ROOT)
        rows = Rows.create(prompts, ones, ones + 1, -ones[:, None], Sampling.create(ROWS), jnp.arange(ROWS))
        context = Context(target, None, rows, ones > 0, "xla")
        candidates = Candidates(jnp.asarray(TOKENS), jnp.asarray(LOGITS))
        return tree_from_successors(shape, context, candidates, correct, jnp.zeros((ROWS, 1, 1), int))

    return jax.device_get(run(tiny_model()))


def logits_after(row, path):
    *ancestors, parent = ROOT, *path
    return LOGITS[row, len(path)] + BY_PARENT[row, parent] + BY_PATH[row, sum(ancestors) % VOCABULARY]


def likeliest_paths(row, shape):
    frontier = [(0.0, ())]
    found = []
    while len(found) < shape.size:
        cost, path = heapq.heappop(frontier)
        found.append(path)
        if len(path) < shape.depth:
            logits = logits_after(row, path).astype(float)
            for index in np.argsort(-logits)[: shape.top_k]:
                surprise = np.logaddexp.reduce(logits) - logits[index]
                heapq.heappush(frontier, (cost + surprise, (*path, int(TOKENS[row, len(path), index]))))
    return found


def assert_chances_multiply_along_paths(tree, row):
    for node, path in list(enumerate(paths_of(tree, row)))[1:]:
        logits = logits_after(row, path[:-1])
        [own] = np.exp(logits - np.logaddexp.reduce(logits))[TOKENS[row, len(path) - 1] == path[-1]]
        assert tree.chances[row, node] == pytest.approx(own * tree.chances[row, tree.parents[row, node]], rel=1e-3)


def test_best_first_is_exact():
    shape = DynamicTree(DEPTH, top_k=6, size=14)
    tree = draft(shape)
    for row in range(ROWS):
        assert set(paths_of(tree, row)) == set(likeliest_paths(row, shape))
        assert_chances_multiply_along_paths(tree, row)


def test_a_static_tree_ranks_each_nodes_own_logits_and_reports_them():
    shape = StaticTree([[0], [1], [2], [0, 0], [2, 0], [2, 1], [2, 1, 0], [2, 1, 0, 0]])
    tree = draft(shape)
    for row in range(ROWS):
        assert_chances_multiply_along_paths(tree, row)
        paths = paths_of(tree, row)
        for node, ranks in enumerate(shape.choices, 1):
            parent = tree.parents[row, node]
            expected = np.full(VOCABULARY, -np.inf)
            expected[TOKENS[row, len(ranks) - 1]] = logits_after(row, paths[parent])
            np.testing.assert_allclose(tree.drawn_from[row, parent], expected, atol=1e-5)
            assert tree.tokens[row, node] == np.argsort(-expected)[ranks[-1]]


@pytest.mark.parametrize("count", [4, 25])
def test_a_shortlist_is_the_same_from_shares_of_the_vocabulary(count, monkeypatch):
    monkeypatch.setattr("specjax.decode.drafting.shortlist.EVERY_AXIS", AXIS)  # a `vmap` stands in for the mesh
    logits = RANDOM.standard_normal((2, 3, 30), np.float32)
    logits[..., 1::4] = -np.inf
    columns = np.stack([first + count * logits[..., first::count].argmax(axis=-1) for first in range(count)], axis=-1)
    expected = np.take_along_axis(logits, columns, axis=-1), columns

    def on_one_device(share, token_ids):
        return best_of_buckets(share, Vocabulary(token_ids), count, is_split=True)

    whole = jax.jit(lambda: best_of_buckets(logits, Vocabulary(), count, is_split=False))()
    shares = np.stack(np.split(logits, 3, axis=-1)), np.arange(30).reshape(3, -1)
    split = jax.jit(jax.vmap(on_one_device, axis_name=AXIS))(*shares)
    for wanted, alone, shared in zip(expected, whole, split, strict=True):
        np.testing.assert_array_equal(alone, wanted)
        np.testing.assert_array_equal(shared, [wanted] * 3)
