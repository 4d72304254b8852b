import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax.engine.setup.weights import snapshot, with_values
from specjax.errors import ConfigError
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.rounding import SCHEMES, group_count, pack
from specjax.model.adapters.reduced_head import reduce_vocabulary
from specjax.model.draft.dflash import random_dflash
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.medusa import random_medusa
from specjax.model.families.llama import Llama
from specjax.model.layers.linear import Embedding, linears
from specjax.model.presets import random_model
from specjax.model.quantize import quantization_of, quantize
from tests.devices import pretend_device
from tests.tiny_models import TINY, randomised, tiny_model

STATES = np.random.default_rng(0).standard_normal((2, TINY.hidden_size), np.float32)
# The error of rounding normal weights, as a share of their size.
ERRORS = {"int8": 0.008, "fp8": 0.03, "int4": 0.1, "int4-f32": 0.1, "mxfp4": 0.12, "nvfp4": 0.1, "int8-asym": 0.007}

dense = jax.jit(lambda packed: packed.dense(jnp.float32))
logits = jax.jit(Llama.logits)


def relative_error(found, exact):
    return np.linalg.norm(np.asarray(found) - np.asarray(exact)) / np.linalg.norm(exact)


def shapes(module):
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), module)


def schemes(module):
    packed = ((path, linear.matrix()) for path, linear in linears(module) if not isinstance(linear, Embedding))
    return {path: matrix.kind for path, matrix in packed}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_row_is_rounded_at_its_own_scale(scheme):
    matrix = np.random.default_rng(0).standard_normal((32, 64 if scheme == "mxfp4" else 48), np.float32)
    sizes = np.float32(10.0 ** np.linspace(-3, 3, 32))[:, None]
    matrix[3], matrix[4], matrix[5, 7] = 0, abs(matrix[4]), 0
    found = np.asarray(dense(pack(matrix * sizes, scheme))) / sizes
    assert ERRORS[scheme] / 2 < relative_error(found, matrix) < ERRORS[scheme]
    assert not found[3].any() and found[5, 7] == 0


def test_int4_takes_the_largest_group_that_divides_the_width(monkeypatch):
    widths = (28672, 14336, 4096, 960, 576, 48)
    for platform, sizes, head in (("cpu", [128, 64, 32, 32, 32, 16], 15), ("gpu", [128, 128, 128, 64, 64, 16], 1)):
        pretend_device(monkeypatch, platform=platform)
        assert [width // group_count(width, "int4") for width in widths] == sizes
        assert (group_count(960, "int8"), group_count(960, "int8", by_token=True)) == (1, head)
    with pytest.raises(ConfigError, match="multiples of 8, not 36"):
        quantize(shapes(tiny_model(intermediate_size=36)), "int4")


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_model_shares_what_it_does_not_pack(tied):
    model = tiny_model(tie_embeddings=tied, qkv_bias=True)
    small = quantize(model, "int4")
    assert schemes(small) == dict.fromkeys(schemes(small), "int4") | {"head": "int8"}
    assert (quantization_of(model), quantization_of(small)) == (None, "int4")
    assert (model.head is None) == tied
    for part in (lambda m: m.embedding.weight, lambda m: m.norm.weight, lambda m: m.layers[1].attention.qkv.bias):
        assert part(small).get_value() is part(model).get_value()
    assert relative_error(dense(small.layers[1].mlp.down.matrix()), model.layers[1].mlp.down.matrix()) < ERRORS["int4"]
    assert relative_error(logits(small, STATES), logits(model, STATES)) < ERRORS["int8"]

    for abstract in (quantize(shapes(model), "int4"), nnx.eval_shape(lambda: quantize(model, "int4"))):
        assert jax.tree.leaves(shapes(abstract)) == jax.tree.leaves(shapes(small))
    assert jax.tree.structure(quantize(shapes(model), "int4")) == jax.tree.structure(small)


def test_packed_matrices_are_packed_again_only_to_shrink_them():
    wide = quantize(tiny_model(), "int8")
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (wide, quantize(wide, "int8"))), strict=True))
    narrow = quantize(shapes(wide), "int4")
    assert schemes(narrow) == schemes(quantize(shapes(tiny_model()), "int4"))
    for module, scheme, message in [
        (narrow, "int8", "int4 already"),
        (wide, "fp8", "int8 already"),
        (wide, 4, "not 4"),
    ]:
        with pytest.raises(ConfigError, match=message):
            quantize(module, scheme)


def test_a_snapshot_casts_no_codes_or_scales():
    small = quantize(shapes(tiny_model()), "fp8")
    cast = jax.eval_shape(lambda model: snapshot(model, jnp.bfloat16), small)
    assert cast.dtype == jnp.bfloat16
    assert jax.tree.leaves(shapes(cast.layers[0].mlp.down)) == jax.tree.leaves(shapes(small.layers[0].mlp.down))


@pytest.mark.parametrize("tied", [False, True])
def test_new_values_are_packed_as_the_old_ones_were(tied):
    old, new = quantize(shapes(tiny_model(tie_embeddings=tied)), "int4"), tiny_model(1, tie_embeddings=tied)
    packed = quantize(new, "int4")
    for values in (new, nnx.state(new), packed):
        jax.tree.map(np.testing.assert_array_equal, with_values(old, values, jnp.float32), packed)
    with pytest.raises(ConfigError, match=r"is \[32, 32\] in int8 with \[32, 1\] scales, and should be .* in int4"):
        with_values(old, quantize(new, "int8"), jnp.float32)


def test_reducing_the_vocabulary_and_quantizing_commute():
    model, kept = tiny_model(), [30, 4, 9]
    small = quantize(model, "int8")
    expected = np.where(np.isin(np.arange(TINY.vocab_size), kept), logits(small, STATES), -np.inf)
    for reduced in (reduce_vocabulary(small, kept), quantize(reduce_vocabulary(model, kept), "int8")):
        assert isinstance(reduced.head.matrix(), QuantizedMatrix)
        np.testing.assert_allclose(logits(reduced, STATES), expected, atol=1e-5)


@pytest.mark.parametrize("make", [random_eagle, lambda *args: random_eagle(*args, 1), random_dflash, random_medusa])
def test_a_drafters_network_keeps_its_dtype_and_an_8_bit_head(make):
    small = quantize(nnx.eval_shape(lambda: make(TINY, jnp.bfloat16)), "int4")
    heads = {path for path in schemes(small) if path == "head" or path.startswith("outputs.")}
    assert schemes(small) == dict.fromkeys(schemes(small), "int4") | dict.fromkeys(heads, "int8")
    assert make is random_medusa or small.dtype == jnp.bfloat16


def test_packed_medusa_heads_give_nearly_the_same_logits():
    heads, run = randomised(nnx.eval_shape(lambda: random_medusa(TINY, jnp.float32))), lambda h: h(STATES, None, 1)
    assert 0 < relative_error(jax.jit(run)(quantize(heads, "int8")), jax.jit(run)(heads)) < 2 * ERRORS["int8"]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_random_packed_weights_are_the_rounded_random_weights(scheme):
    config = dataclasses.replace(TINY, intermediate_size=64) if scheme == "mxfp4" else TINY
    small, plain = random_model(config, jnp.bfloat16, 3, scheme), random_model(config, jnp.bfloat16, 3)
    jax.tree.map(np.testing.assert_array_equal, small, quantize(plain, scheme))
