from specjax.decode import DraftModel, NGram, StaticTree
from specjax.decode.drafters.combined import Combined
from tests.decode.cases import Case
from tests.tiny_models import blurred, tiny_model


def _build():
    target = tiny_model(vocab_size=4)
    return target, Combined(NGram(length=4, min_match=1), DraftModel(StaticTree.chain(1), blurred(target, 0.3)))


# Both propose chains, so later branches and paths of more than one draft are the lookup's.
CASES = [Case("combined", _build, branches=True)]
