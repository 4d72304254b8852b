"""Every registered family, on the folders that scripts/golden/family.py wrote with transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from specjax import check_model, load_model
from specjax.model.layers.linear import linears
from specjax.model.loading.conversion import convert
from specjax.model.quantize import is_quantized, quantization_of, untie
from specjax.model.registry import model_types
from tests.decode.reference import logits_of

FOLDERS = {folder.name: folder for folder in sorted((Path(__file__).parents[1] / "golden/families").iterdir())}
# One whose layers keep everything, one whose layers all slide, one that has both, and one with a state and experts.
ONE_OF_EACH_KIND = ("llama", "mistral", "gemma3_text", "qwen3_next")


def assert_golden(model, name, atol=3e-5):
    expected = np.load(FOLDERS[name] / "expected.npz")
    np.testing.assert_allclose(logits_of(model, expected["tokens"]), expected["logits"], atol=atol, rtol=0)


def test_every_registered_family_has_a_golden_folder():
    folders = [
        *FOLDERS.values(),
        *(each for kind in ("media", "seq2seq") for each in (Path(__file__).parents[1] / "golden" / kind).iterdir()),
    ]
    stored = {json.loads((folder / "config.json").read_text())["model_type"] for folder in folders}
    assert stored == set(model_types())


@pytest.mark.parametrize("name", FOLDERS)
def test_logits_match_transformers(name):
    assert_golden(load_model(FOLDERS[name], "float32"), name)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ONE_OF_EACH_KIND else pytest.mark.slow) for name in FOLDERS]
)
def test_check_model(name):
    report = check_model(FOLDERS[name], **np.load(FOLDERS[name] / "expected.npz"))
    assert {
        "golden logits",
        "chunked prefill",
        "plain steps",
        "trees",
        "cached prefix",
        "same bits",
    } <= report.errors.keys()


@pytest.mark.parametrize("name", FOLDERS)
def test_a_converted_folder_has_the_same_logits(name, tmp_path):
    assert_golden(load_model(convert(FOLDERS[name], tmp_path / "converted"), "float32"), name)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("name", FOLDERS)
def test_quantized_logits_are_those_of_the_rounded_weights_and_survive_converting(name, scheme, tmp_path):
    expected = np.load(FOLDERS[name] / "expected.npz")
    model = load_model(FOLDERS[name], "float32", quantization=scheme)
    found = logits_of(model, expected["tokens"])
    assert quantization_of(model) == scheme
    dense = load_model(FOLDERS[name], "float32")
    if dense.head is None:
        untie(dense)
    originals = dict(linears(dense))
    for path, linear in linears(model):
        if is_quantized(linear.matrix()):
            exact, rounded = originals[path].matrix(), linear.matrix().dense(np.float32)
            most = {"int8": 0.01, "fp8": 0.03, "int4": 0.12}[linear.matrix().kind]
            assert np.linalg.norm(rounded - exact) < most * np.linalg.norm(exact)
            originals[path].weight.set_value(rounded)
    np.testing.assert_allclose(found, logits_of(dense, expected["tokens"]), atol=1e-3)
    converted = load_model(convert(FOLDERS[name], tmp_path / "converted", quantization=scheme), "float32")
    np.testing.assert_allclose(logits_of(converted, expected["tokens"]), found, atol=1e-4)
