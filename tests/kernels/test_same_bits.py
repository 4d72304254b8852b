"""A token's matmul has the same bits among any number of tokens, and in any place among them."""

import dataclasses

import jax
import numpy as np
import pytest

from specjax.decode import COMPILER_OPTIONS
from specjax.kernels.matmul.fused import matmul
from specjax.kernels.matmul.quantized import QuantizedMatrix
from tests.kernels import test_matmul as dense
from tests.kernels import test_quantized_matmul as quantized
from tests.kernels.products import options_of
from tests.parameters import named

SMALL = {
    "gate": dense.Case((), 1536, 576, norm=True, gated=True, bias=True),
    "logits": dense.Case((), 576, 1088, result="float32", dtype="float16"),
    "int4": quantized.Case("int4", (), 576, 640, 64, norm=True, residual=True),
}
LARGE = {
    "qkv": dense.Case((), 3584, 4608, norm=True, bias=True),
    "GELU gate": dense.Case((), 1152, 6912, norm=True, gated=True, gelu=True, zero_centered=True),
    "down": dense.Case((), 14336, 4096, residual=True),
    "int8 qkv": quantized.Case("int8", (), 4096, 6144, norm=True, bias=True),
    "int4 gate": quantized.Case("int4", (), 4096, 14336, 128, norm=True, gated=True),
    "int4 down": quantized.Case("int4", (), 11008, 4096, 64, residual=True, dtype="float16"),
    "fp8 head": quantized.Case("fp8", (), 2048, 16032, result="float32"),
}


def check(case, backend, counts):
    case = dataclasses.replace(case, tokens=(counts[0],))
    if isinstance(case, dense.Case):
        x, weight, scale, bias, residual = case.arrays()
    else:
        weight, x, scale, bias, residual = case.arrays()
        weight = jax.jit(QuantizedMatrix.of)(*weight)

    def run(x, weight, scale, bias, residual):
        return matmul(x, weight, backend, **options_of(case, scale, bias, residual))

    def last(count):
        added = None if residual is None else np.asarray(residual)[-count:]
        return np.asarray(
            jax.jit(run, compiler_options=COMPILER_OPTIONS)(np.asarray(x)[-count:], weight, scale, bias, added)
        )

    whole = last(counts[0])
    assert np.isfinite(whole.astype(np.float32)).all() and whole.any()
    assert {count: int((last(count) != whole[-count:]).sum()) for count in counts[1:]} == dict.fromkeys(counts[1:], 0)


@pytest.mark.parametrize("case", named(SMALL) + named({"down": LARGE["down"]}, pytest.mark.gpu))
def test_xla(case):
    check(case, "xla", (300, 1, 37))


@pytest.mark.gpu
@pytest.mark.parametrize("case", named(SMALL | LARGE))
def test_mosaic(case):
    check(case, "mosaic", (1100, 1, 13, 32, 64, 70))
