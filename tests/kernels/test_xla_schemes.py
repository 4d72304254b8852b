"""The schemes that no Hopper kernel reads, against NumPy's own types for 4-bit floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import COMPILER_OPTIONS
from specjax.kernels.matmul.float4 import e2m1_codes, e2m1_values, e8m0_values
from specjax.kernels.matmul.fused import choose_matmul, matmul
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.rounding import pack, round_matrix

SCHEMES = ["mxfp4", "nvfp4", "int4-f32", "int8-asym"]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def values(scheme, codes, scales, third):
    if scheme == "mxfp4":
        scales = scales.view(jnp.float8_e8m0fnu)
    scales = scales.astype(np.float32) * (third if scheme == "nvfp4" else 1)
    codes = (codes.view(jnp.float4_e2m1fn) if scheme.endswith("fp4") else codes).astype(np.float32)
    groups = codes.reshape(*scales.shape, -1) - (0 if scheme.endswith("fp4") else third[..., None])
    return (groups * scales[..., None]).reshape(codes.shape)


def test_every_code_has_its_value():
    codes = np.arange(16, dtype=np.uint8)
    assert np.asarray(jax.jit(e2m1_values)(codes)).tobytes() == codes.view(jnp.float4_e2m1fn).astype("f4").tobytes()
    scales = np.arange(1, 255, dtype=np.uint8)
    np.testing.assert_array_equal(jax.jit(e8m0_values)(scales), scales.view(jnp.float8_e8m0fnu).astype(np.float32))


def test_values_round_to_the_nearest_code_and_ties_to_the_even_one():
    exact = np.arange(-8, 8, 0.125, dtype=np.float32)
    expected = np.clip(exact, -6, 6).astype(jnp.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(jax.jit(e2m1_codes)(exact), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packing_loses_nothing_and_a_band_is_its_rows(scheme):
    weight = jax.device_get(round_matrix(normal(6, 96), scheme))

    @jax.jit
    def run(weight, start):
        packed = QuantizedMatrix.of(*weight)
        return packed, packed.unpack(), packed.dense(jnp.float32), packed.band(start, 2).dense(jnp.float32)

    packed, again, dense, band = run(weight, 3)
    assert (packed.kind, packed.shape) == (scheme, (6, 96))
    assert packed.codes.nbytes == 6 * (96 if scheme == "int8-asym" else 48)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), again, weight)
    np.testing.assert_array_equal(dense, values(scheme, *weight))
    np.testing.assert_array_equal(band, np.asarray(dense)[3:5])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_kernel_objects_by_name(scheme):
    weight = pack.eval_shape(jax.ShapeDtypeStruct((256, 256), jnp.bfloat16), scheme)
    choice = choose_matmul("mosaic", jnp.bfloat16, weight, gated=False)
    assert (choice.backend, choice.reason) == ("xla", f"it reads int8, fp8 and int4, not {scheme}")


@pytest.mark.parametrize(
    "scheme", [*SCHEMES[:2], *(pytest.param(name, marks=pytest.mark.slow) for name in SCHEMES[2:])]
)
def test_a_token_has_the_same_bits_among_any_number(scheme):
    weight = jax.device_get(round_matrix(normal(640, 192), scheme))  # enough rows for a CPU to take them in bands
    packed = jax.jit(QuantizedMatrix.of)(*weight)
    x = normal(70, 192).astype(jnp.bfloat16)
    run = jax.jit(lambda x, packed: matmul(x, packed, "mosaic", dtype=jnp.float32), compiler_options=COMPILER_OPTIONS)
    whole = np.asarray(run(x, packed))
    rounded = values(scheme, *weight).astype(jnp.bfloat16).astype(np.float32)
    np.testing.assert_allclose(whole, x.astype(np.float32) @ rounded.T, atol=1e-4)
    np.testing.assert_array_equal(run(x[-1:], packed), whole[-1:])
