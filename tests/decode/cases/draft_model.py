from specjax.decode import DraftModel, DynamicTree, StaticTree
from tests.decode.cases import Case
from tests.tiny_models import blurred, tiny_model


def _pair(shape):
    return lambda: (tiny_model(), DraftModel(shape, blurred(tiny_model())))


CASES = [
    Case("draft-model-chain", _pair(StaticTree.chain(4))),
    Case("draft-model-dynamic-tree", _pair(DynamicTree(depth=4, top_k=3, size=14)), branches=True),
    Case("draft-model-static-tree", _pair(StaticTree([[0], [1], [0, 0], [1, 0], [0, 0, 1], [1, 0, 0]])), branches=True),
]
