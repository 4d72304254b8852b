import dataclasses
import itertools

from flax import nnx

from specjax.decode import StaticTree
from specjax.decode.drafters.assistant import Assistant
from specjax.model.draft.assistant import AssistantConfig, AssistantNetwork
from specjax.model.loading.config import config_from_json
from specjax.model.presets import sizes
from specjax.model.registry import abstract_model
from tests.decode.cases import Case
from tests.tiny_models import randomised

_SETTINGS = sizes(2, 32, 48, 4, 2) | {
    "model_type": "gemma4_text",
    "vocab_size": 4,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 12,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": False,
    "layer_types": ["sliding_attention", "full_attention"],
}


def _build():
    """No random network can foresee a random target. With four tokens, a tree that holds two or three need not."""
    target = config_from_json(_SETTINGS)
    config = AssistantConfig(dataclasses.replace(target, hidden_size=16, sources=(0, 1)), target.hidden_size)
    network = randomised(nnx.eval_shape(lambda: AssistantNetwork(config, rngs=nnx.Rngs(0))))
    choices = [path for depth in (1, 2, 3) for path in itertools.product(*map(range, (3, 2, 2)[:depth]))]
    return randomised(abstract_model(target, "float32")), Assistant(StaticTree(choices), network)


CASES = [Case("assistant-static-tree", _build, branches=True, slow=True)]
