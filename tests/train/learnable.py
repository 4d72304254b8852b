import jax
import numpy as np

from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import EOS


def learnable_model(**config):
    """Weak layers and few likely tokens let a drafter learn in seconds. It never stops, so batches have one shape."""
    model = tiny_model(vocab_size=320, eos_token_ids=(EOS,), **config)
    model.layers = jax.tree.map(lambda x: np.asarray(x) * (0.3 if x.ndim == 2 else 1), model.layers)
    model.head.weight.set_value(np.asarray(model.head.weight[...]) * 3 * (np.arange(320) >= 260)[:, None])
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x, np.float32)), model)
