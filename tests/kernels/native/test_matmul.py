"""The CPU's matmuls against NumPy in float64, on seeded shapes that leave every kind of remainder."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from specjax.kernels.matmul.fused import matmul
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.rounding import SCHEMES, pack
from specjax.kernels.native.matmul import grouped_matmul, takes_integers
from specjax.kernels.norm import Norm

pytestmark = pytest.mark.native

DTYPES = ("float32", "bfloat16", "float16")
GATES = {
    "silu": lambda x: x * expit(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def normal(random, dtype, *shape, scale=1.0):
    return (scale * random.standard_normal(shape)).astype(jnp.dtype(dtype))


def wide(x):
    return np.asarray(x.dense(jnp.float32) if isinstance(x, QuantizedMatrix) else x).astype(np.float64)


def in_eight_bits(x):
    blocks = x.astype(np.float32).reshape(len(x), -1, 32)
    sizes = np.abs(blocks).max(axis=-1, keepdims=True)
    return (np.rint(blocks * (np.float32(127) / sizes)) * wide(sizes) / 127).reshape(x.shape)


def product(x, weight, **options):
    def run(x, weight):
        return matmul(x, weight, "native", dtype="float32", **options)

    return np.asarray(jax.jit(run)(x, weight))


def check(x, weight):
    tokens = in_eight_bits(x) if takes_integers(x.dtype, weight) else wide(x)
    found = product(x, weight)
    np.testing.assert_allclose(found, tokens @ wide(weight).T, atol=2e-5)
    for count in {1, min(7, len(x))}:
        np.testing.assert_array_equal(product(x[-count:], weight), found[-count:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 35, 7), (15, 48, 100), (150, 77, 960), (40, 20, 8200)])
def test_dense_weights(dtype, shape):
    random = np.random.default_rng(0)
    tokens, rows, inputs = shape
    check(normal(random, dtype, tokens, inputs), normal(random, dtype, rows, inputs, scale=inputs**-0.5))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(2, 5, 32), (15, 70, 160), (139, 49, 448), (9, 64, 640)])
def test_every_scheme(scheme, shape):
    random = np.random.default_rng(1)
    tokens, rows, inputs = shape
    weight = pack(normal(random, "float32", rows, inputs, scale=inputs**-0.5), scheme)
    for dtype in DTYPES[:2]:
        check(normal(random, dtype, tokens, inputs), weight)


@pytest.mark.parametrize("inputs, groups", [(6, 1), (24, 3), (192, 2), (256, 1), (256, 2), (256, 4), (256, 16)])
def test_published_groups_with_the_most_distant_codes_and_zeros(inputs, groups):
    random = np.random.default_rng(2)
    scales = random.uniform(-1e-3, 1e-3, (37, groups)).astype(np.float32)
    eights = random.choice([-128, -1, 0, 127], (37, inputs)).astype(np.int8)
    fours = random.integers(16, size=(37, inputs), dtype=np.uint8)
    zeros = random.choice([0.0, 8.0, 127.0], scales.shape)
    for fields in ((eights, scales, None), (fours, scales, zeros)):
        check(normal(random, "float16", 5, inputs), QuantizedMatrix.of(*jax.tree.map(jnp.asarray, fields)))


def test_only_16_bit_tokens_are_rounded_and_only_for_plain_integers():
    weights = {scheme: pack.eval_shape(jax.ShapeDtypeStruct((8, 128), "float32"), scheme) for scheme in SCHEMES}
    assert {scheme for scheme, weight in weights.items() if takes_integers("bfloat16", weight)} == {"int8", "int4"}
    assert not any(takes_integers("float32", weight) for weight in weights.values())


@pytest.mark.parametrize("seed", range(12))
def test_the_steps_around_the_product(seed):
    random = np.random.default_rng(seed)
    dtype = DTYPES[seed % 3]
    gate = (None, *GATES)[seed // 3 % 3]
    outputs, inputs = random.integers(1, 90, 2).tolist()
    rows = outputs * (1 + bool(gate))
    x = normal(random, dtype, 2, 3, inputs, scale=9)
    weight = normal(random, dtype, rows, inputs, scale=inputs**-0.5)
    norm = Norm(normal(random, dtype, inputs), 0.5, zero_centered=seed % 2 == 0)
    bias = normal(random, dtype, *[(), (2, 1), (2, 3), ()][seed % 4], rows, scale=100 if seed == 7 else 1)
    residual = normal(random, dtype, 2, 3, outputs)

    normed = wide(x) / np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True) + norm.eps)
    y = wide((normed * (wide(norm.weight) + norm.zero_centered)).astype(x.dtype)) @ wide(weight).T + wide(bias)
    expected = (GATES[gate](y[..., :outputs]) * y[..., outputs:] if gate else y) + wide(residual)
    options = {"norm": norm, "bias": bias, "gate": gate, "residual": residual}
    found = product(x, weight, **options)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)
    np.testing.assert_array_equal(matmul(x, weight, "native", **options), found.astype(x.dtype))


@pytest.mark.parametrize("scheme", [None, "int8", "int4", "fp8"])
def test_a_token_of_nan_or_zeros_leaves_its_neighbours_alone(scheme):
    random = np.random.default_rng(3)
    x = normal(random, "bfloat16", 4, 96)
    weight = normal(random, "bfloat16", 20, 96)
    weight = pack(weight, scheme) if scheme else weight
    clean = product(x, weight)
    x[1, 70] = np.nan
    x[2] = 0
    found = product(x, weight)
    assert np.isnan(found[1]).all() and not found[2].any()
    np.testing.assert_array_equal(found[::3], clean[::3])


@pytest.mark.parametrize("scheme", [None, "int4", "mxfp4"])
def test_a_tile_meets_its_own_expert(scheme):
    random = np.random.default_rng(4)
    x = normal(random, "bfloat16", 3, 5, 64)
    weight = normal(random, "bfloat16", 4 * 21, 64)
    weight = pack(weight, scheme) if scheme else weight
    experts, filled = np.array([1, 3, 3]), np.array([5, 2, 0])
    whole = np.asarray(matmul(x, weight, "native")).reshape(3, 5, 4, 21)
    expected = np.where((np.arange(5) < filled[:, None])[..., None], whole[np.arange(3), :, experts], 0)
    np.testing.assert_array_equal(grouped_matmul(x, weight, 21, experts, filled), expected)
