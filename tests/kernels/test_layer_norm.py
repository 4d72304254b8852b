"""The GPU's LayerNorm. Without a card it runs in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.model.layers.norm import LayerNorm, normalized
from tests import sm80


def check(width, tokens):
    x, weight, bias = (
        jnp.asarray(np.random.default_rng(seed).normal(2, 3, shape), jnp.bfloat16)
        for seed, shape in enumerate([(tokens, width), width, width])
    )
    norm = LayerNorm(width, 1e-5, jnp.bfloat16)
    norm.weight.set_value(weight)
    norm.bias.set_value(bias)
    run = jax.jit(lambda x: normalized(norm, x, sm80.BACKEND))
    assert "name=normalize" in str(run.trace(x).jaxpr)

    wide, weight, bias = (np.asarray(each, np.float64) for each in (x, weight, bias))
    wanted = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * weight + bias
    np.testing.assert_allclose(np.asarray(run(x), np.float64), wanted, rtol=2**-8, atol=1e-4)
    np.testing.assert_array_equal(run(x)[-1:], run(x[-1:]))


def test_it_matches_float64():
    with sm80.running():
        check(128, 2)


@sm80.ON_A_CARD
@pytest.mark.parametrize("width", [192, 384, 1280])
def test_it_matches_float64_on_a_card(width):
    check(width, 700)


@pytest.mark.parametrize("width", [192, 1280])
def test_it_lowers_for_ampere(width, monkeypatch):
    norm = LayerNorm(width, 1e-5, jnp.bfloat16)
    with sm80.lowering_for("A100", monkeypatch) as modules:
        traced = jax.jit(lambda x: normalized(norm, x, sm80.BACKEND)).trace(jnp.ones((3, width), jnp.bfloat16))
        traced.lower(lowering_platforms=("cuda",))
    assert len(modules) == 1
