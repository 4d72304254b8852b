"""Damaged files load, or are refused in one line. test_torch_file.py does the same for pickles."""

import json
import random

import pytest

from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import CheckpointError
from specjax.model.loading.config import config_from_json, read_config
from tests.mutations import mutate

ODD_VALUES = [None, True, 0, -1, 3, 10**400, 0.5, 1e308, float("nan"), "", "a\nb", [], [[1]], ["a"], {}, {"a": {}}]


def count_refusals(trials, attempt):
    refused = 0
    for _ in range(trials):
        try:
            attempt()
        except CheckpointError as error:
            assert "\n" not in str(error)
            refused += 1
    return refused


@pytest.mark.parametrize(
    ("case", "name"),
    [("plain", "model.safetensors"), ("plain", "config.json"), ("sharded-biases", "model.safetensors.index.json")],
)
def test_damaged_bytes(copy_of, case, name):
    rng, path = random.Random(0), copy_of(case) / name
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little") if name == "model.safetensors" else len(data)

    def attempt():
        path.write_bytes(mutate(data[:header], rng) + data[header:])
        read_config(checkpoint := open_checkpoint(path.parent))
        for tensor in checkpoint.tensors.values():
            assert ((array := tensor.read()).shape, array.dtype) == (tensor.shape, tensor.dtype)

    assert 0 < count_refusals(300, attempt) < 300


def test_odd_values_in_a_config(golden):
    rng, texts = random.Random(0), [path.read_text() for path in sorted(golden.glob("llama/*/config.json"))]

    def attempt():
        config = json.loads(rng.choice(texts))
        for _ in range(rng.randint(1, 2)):
            part = rng.choice([config, *(value for value in config.values() if isinstance(value, dict) and value)])
            part[rng.choice(list(part))] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
        config_from_json(config)

    assert 0 < count_refusals(5000, attempt) < 5000
