"""Targets other than a plain Llama."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.cache.none import NoCache
from specjax.model.loading.conversion import convert
from specjax.train.job import train
from specjax.train.settings import Settings
from tests.model.test_golden import logits_of
from tests.tiny_models import tiny_model


@pytest.mark.slow
def test_a_drafter_learns_from_a_quantized_target(target, options, tmp_path):
    packed = convert(target, tmp_path / "packed", quantization="int4")
    assert train(packed, tmp_path / "out", Settings(**options | {"trials": 4})).tokens_per_round > 1.5


@pytest.mark.slow
def test_the_teacher_keeps_to_the_targets_windows():
    model, tokens = tiny_model(windows=(5, None), sinks=2), np.arange(24)[None]
    taught = jax.jit(lambda model: model.logits(model(tokens, jnp.arange(24)[None], NoCache())[0]))(model)
    np.testing.assert_allclose(taught, logits_of(model, tokens), atol=1e-4)
