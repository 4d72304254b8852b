"""Targets other than a plain Llama."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import load_drafter, load_model
from specjax.cache.none import NoCache
from specjax.model.loading.conversion import convert
from specjax.train.job import train
from specjax.train.settings import Settings
from tests.model.test_families import FOLDERS
from tests.model.test_golden import logits_of
from tests.tiny_checkpoints import with_tokenizer
from tests.tiny_models import tiny_model


@pytest.mark.slow
def test_a_drafter_learns_from_a_quantized_target(target, options, tmp_path):
    packed = convert(target, tmp_path / "packed", quantization="int4")
    assert train(packed, tmp_path / "out", Settings(**options | {"trials": 4})).tokens_per_round > 1.5


@pytest.mark.slow
def test_a_block_drafter_learns_in_bfloat16_through_a_quantized_output_head(target, options, tmp_path):
    packed = convert(target, tmp_path / "packed", quantization="int8")
    settings = Settings(**options | {"kind": "dspark", "dtype": "bfloat16", "draft_vocab": None, "epochs": 8})
    assert train(packed, tmp_path / "out", settings).held_out_accuracy[-1] > 0.3


@pytest.mark.slow
def test_the_teacher_keeps_to_the_targets_windows():
    model, tokens = tiny_model(windows=(5, None), sinks=2), np.arange(24)[None]
    taught = jax.jit(lambda model: model.logits(model(tokens, jnp.arange(24)[None], NoCache())[0]))(model)
    np.testing.assert_allclose(taught, logits_of(model, tokens), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "glm4", "phi3", "granite", "smollm3"])
@pytest.mark.parametrize("kind", ["eagle3", "medusa", "dspark"])
def test_a_drafter_is_trained_for_each_family_and_loads(name, kind, options, tmp_path):
    (folder := tmp_path / "target").mkdir()
    with_tokenizer(FOLDERS[name], folder)
    train(folder, tmp_path / "out", Settings(**options | {"kind": kind, "epochs": 1, "trials": 0}))
    drafter = load_drafter(tmp_path / "out", load_model(folder, "float32"))
    assert type(drafter).__name__ == {"eagle3": "Eagle", "medusa": "Medusa", "dspark": "DFlash"}[kind]
