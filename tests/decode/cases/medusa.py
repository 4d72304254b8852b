import itertools

from flax import nnx

from specjax.decode import StaticTree
from specjax.decode.drafters.medusa import Medusa
from specjax.model.draft.medusa import MedusaConfig, MedusaHeads
from tests.decode.cases import Case
from tests.tiny_models import randomised, tiny_model


def _build():
    """No head can foresee a random target. With four tokens, a tree that holds two or three of them need not."""
    config = MedusaConfig(hidden_size=32, vocab_size=4, num_heads=4)
    heads = randomised(nnx.eval_shape(lambda: MedusaHeads(config, rngs=nnx.Rngs(0))))
    choices = [path for depth in (1, 2, 3) for path in itertools.product(*map(range, (3, 2, 2)[:depth]))]
    return tiny_model(vocab_size=4), Medusa(StaticTree(choices), heads)


CASES = [Case("medusa-static-tree", _build, branches=True)]
