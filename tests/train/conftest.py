import json

import jax
import numpy as np
import pytest

from specjax.model.checkpoint.export import export_llama
from specjax.train.job import train
from specjax.train.settings import Settings
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import EOS, byte_level


@pytest.fixture(scope="session")
def model():
    """Weak layers and few likely tokens let a drafter learn in seconds. It never stops, so batches have one shape."""
    model = tiny_model(vocab_size=320, max_positions=192, eos_token_ids=(EOS,))
    model.layers = jax.tree.map(lambda x: np.asarray(x) * (0.3 if x.ndim == 2 else 1), model.layers)
    model.head.weight.set_value(np.asarray(model.head.weight[...]) * 3 * (np.arange(320) >= 260)[:, None])
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x, np.float32)), model)


@pytest.fixture(scope="session")
def save_target(tmp_path_factory):
    def save(model):
        folder = tmp_path_factory.mktemp("target")
        export_llama(model, folder)
        byte_level().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def target(model, save_target):
    return save_target(model)


@pytest.fixture(scope="session")
def options(tmp_path_factory):
    """Runs with these share their data and their programs."""
    folder = tmp_path_factory.mktemp("data")
    characters = np.random.default_rng(0).integers(33, 127, (128, 8))
    (folder / "prompts.json").write_text(json.dumps(["".join(map(chr, row)) for row in characters]))
    return {
        "prompts": (folder / "prompts.json",),
        "raw": True,
        "temperature": 0.0,
        "max_length": 32,
        "depth": 2,
        "epochs": 3,
        "draft_vocab": 256,
        "batch_size": 8,
        "trials": 0,
        "cache": folder / "cache",
    }


@pytest.fixture(scope="session")
def run(target, options):
    return lambda out, **changes: train(target, out, Settings(**options | changes))
