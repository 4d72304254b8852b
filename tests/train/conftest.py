import json

import numpy as np
import pytest

from specjax.model.saving import save_model
from specjax.train.job import train
from specjax.train.settings import Settings
from tests.tiny_tokenizers import byte_level
from tests.train.learnable import learnable_model


@pytest.fixture(scope="session")
def model():
    return learnable_model(max_positions=192)


@pytest.fixture(scope="session")
def save_target(tmp_path_factory):
    def save(model):
        folder = tmp_path_factory.mktemp("target")
        save_model(model, folder)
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
