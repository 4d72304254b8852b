import jax
import numpy as np
import pytest

from specjax.decode import DynamicTree, StaticTree, Tree
from specjax.errors import DrafterError
from specjax.paged_attention.masks import unpack

BATCH, SIZE, DEPTH = 200, 40, 5


def ancestors(parents, node):
    return [0] if node == 0 else [*ancestors(parents, parents[node]), node]


def test_masks_and_paths_match_a_walk_in_python():
    random = np.random.default_rng(0)
    parents = np.maximum(random.integers(np.arange(SIZE).clip(1), size=(BATCH, SIZE)), 0)
    tokens, follows = random.integers(100, size=(2, BATCH, SIZE))
    live, agreed = random.integers(1, SIZE + 1, size=BATCH), random.random((BATCH, SIZE)) < 0.8

    @jax.jit
    def derive(tree, agreed, follows):
        return tree.depths(), unpack(tree.mask(), SIZE), tree.deepest_path(agreed, follows)

    depths, mask, path = jax.device_get(derive(Tree(tokens, parents, live, DEPTH), agreed, follows))
    for row in range(BATCH):
        lines = [line for node in range(SIZE) if len(line := ancestors(parents[row], node)) <= DEPTH + 1]
        for line in lines:
            assert depths[row, line[-1]] == len(line) - 1
            assert np.flatnonzero(mask[row, line[-1]]).tolist() == line
        best = max((line for line in lines if line[-1] < live[row] and agreed[row, line[1:]].all()), key=len)
        assert path.nodes[row, : path.length[row]].tolist() == best
        assert path.tokens[row, : len(best)].tolist() == [*tokens[row, best[1:]], follows[row, best[-1]]]
    assert path.length.max() == DEPTH + 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: StaticTree([[0, 1]]), r"needs its parent \[0\]"),
        (lambda: StaticTree([]), "number of choices"),
        (lambda: StaticTree([[-1]]), "rank"),
        (lambda: StaticTree([0, 1]), "list of lists"),
        (lambda: StaticTree.chain(0), "depth must be"),
        (lambda: DynamicTree(depth=2, top_k=2, size=8), "from 3 to 7, not 8"),
        (lambda: DynamicTree(depth=8, top_k=10, size=257), "from 9 to 256"),
    ],
)
def test_an_impossible_shape_is_refused(build, message):
    with pytest.raises(DrafterError, match=message):
        build()
