import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.decode import Drafter, DraftModel, DynamicTree, NGram, StaticTree, Tree, create_pools, step_rounds
from specjax.decode.drafters.combined import Combined
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.drafters.suffix import Suffix
from specjax.decode.round import RoundInfo
from specjax.errors import DrafterError
from tests.decode.lookups import drafts, seeded
from tests.tiny_models import tiny_model


class Fixed(Drafter):
    tree: Tree

    size = property(lambda self: self.tree.size)
    depth = property(lambda self: self.tree.max_depth)

    def propose(self, context, memory):
        return self.tree, memory


class Tapping(NGram):
    taps = (1,)


@st.composite
def trees(draw, size, depth):
    """Tries over two tokens, so that they overlap often. The padding looks like more nodes."""
    paths = [()]
    while len(paths) < size:
        free = [(*path, token) for path in paths for token in (0, 1) if len(path) < depth]
        paths.append(draw(st.sampled_from([path for path in free if path not in paths])))
    tokens, parents = [[path[-1] if path else 0 for path in paths]], [[paths.index(path[:-1]) for path in paths]]
    return Tree(np.int32(tokens), np.int32(parents), np.int32([draw(st.integers(1, size))]), depth)


@seeded
@given(trees(size=8, depth=5), trees(size=5, depth=2))
def test_the_tree_holds_each_path_of_either_once(deep, shallow):
    for lookup, model in [(deep, shallow), (shallow, deep)]:
        expected = dict.fromkeys(RoundInfo(model, None).drafts(0) + RoundInfo(lookup, None).drafts(0))
        assert drafts(Combined(Fixed(lookup), Fixed(model)), [1]) == list(expected)


def test_copied_text_runs_long_and_new_text_still_drafts():
    # This target counts from 0 to 11 and starts again, so its text is new at first and copied from then on.
    target, cycle = tiny_model(num_layers=1), 12
    for linear in (target.layers[0].attention.out, target.layers[0].mlp.down):
        linear.weight.set_value(np.zeros(linear.weight.shape, np.float32))
    target.embedding.weight.set_value(np.eye(32, dtype=np.float32))
    target.head.weight.set_value(np.float32(np.arange(32)[:, None] == (np.arange(32) + 1) % cycle))
    drafter = Combined(NGram(length=6, min_match=1), Sparse(StaticTree.chain(1), budget=8))
    rounds = step_rounds(jax.device_put(target), [[0]], max_tokens=cycle + 21, drafter=drafter)
    assert [len(info.emitted(0)) for info in rounds] == [2] * 6 + [7] * 3


def test_forwards_what_the_model_needs():
    target = tiny_model()
    model = DraftModel(DynamicTree(6, 4, 12), target)
    combined = Combined(Suffix(), model)
    assert (combined.size, combined.depth, combined.scratch_slots) == (43, 16, model.scratch_slots)
    assert Combined(Suffix(), Tapping()).taps == (1,)
    assert (combined.smaller().lookup.depth, combined.smaller().model.depth) == (8, 3)
    assert Combined(NGram(1), model).smaller().model.depth == 3
    assert Combined(NGram(1), NGram(1)).smaller() is None


def test_refuses_what_cannot_share_a_tree():
    target = tiny_model()
    model = DraftModel(StaticTree.chain(2), target)
    with pytest.raises(DrafterError, match="Tapping reads the target's states"):
        Combined(Tapping(), model)
    with pytest.raises(DrafterError, match="DraftModel has a cache"):
        jax.eval_shape(lambda: create_pools(target, Combined(model, model), batch=1, max_length=8))
    with pytest.raises(DrafterError, match=r"two trees together .* not 258"):
        Combined(Suffix(32, 256), model)
