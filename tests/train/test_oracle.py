"""Set ORACLE_PYTHON to an interpreter with torch, transformers and specforge 0.2.0."""

import os
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import load_drafter
from specjax.cache.none import NoCache
from specjax.model.loading.kinds import load_model
from specjax.train.job import train
from specjax.train.recipes.attention import Unrolled
from specjax.train.settings import Settings
from tests.tiny_models import tiny_model

STEPS = 3
SCRIPT = Path(__file__).parents[2] / "scripts" / "specforge_logits.py"


@jax.jit
def our_logits(target, head, tokens):
    """At each depth, from the last slot that has all its tokens."""
    positions = jnp.arange(tokens.shape[1])[None]
    states, cache = head.project(target(tokens, positions, NoCache(), head.config.taps)[1], "xla"), Unrolled()
    logits = []
    for depth in range(STEPS):
        states, cache = head(target, states, jnp.roll(tokens, -depth - 1, axis=1), positions + depth, cache)
        logits.append(head.logits(target, states)[0, -STEPS - 1])
    return jnp.stack(logits)


def check_against_specforge(target, out):
    subprocess.run([os.environ["ORACLE_PYTHON"], SCRIPT, target, out, out / "theirs.npz"], check=True)
    theirs, model = np.load(out / "theirs.npz"), load_model(target, "float32")
    head = load_drafter(out, model).head
    np.testing.assert_array_equal(head.token_ids(), theirs["token_ids"])
    np.testing.assert_allclose(our_logits(model, head, theirs["tokens"]), theirs["logits"], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif("ORACLE_PYTHON" not in os.environ, reason="needs ORACLE_PYTHON")
def test_a_trained_head_loads_in_specforge_and_gives_our_logits(save_target, options, tmp_path):
    target = save_target(tiny_model(vocab_size=320, max_positions=192, num_layers=8))
    train(target, tmp_path, Settings(**options))
    check_against_specforge(target, tmp_path)
