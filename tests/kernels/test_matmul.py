"""`matmul` on both back ends against float64. Without a Hopper GPU the kernel runs in the interpreter."""

import dataclasses
import functools

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.kernels.device import device_profile
from specjax.kernels.matmul.fused import matmul, side_by_side
from specjax.kernels.norm import Norm
from tests.kernels.products import assert_is_product, options_of
from tests.parameters import named


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: tuple[int, ...]
    inputs: int
    outputs: int
    norm: bool = False
    gated: bool = False
    residual: bool = False
    bias: bool = False
    dtype: str = "bfloat16"
    result: str | None = None
    gelu: bool = False
    zero_centered: bool = False

    def arrays(self):
        rng = np.random.default_rng(0)
        draw = functools.partial(rng.standard_normal, dtype=np.float32)
        rows = self.outputs * (1 + self.gated)
        arrays = [
            draw((*self.tokens, self.inputs)) * rng.uniform(0.2, 2, (*self.tokens, 1)),
            draw((rows, self.inputs)) / np.sqrt(self.inputs),
            draw(self.inputs) if self.norm else None,
            draw(rows) if self.bias else None,
            draw((*self.tokens, self.outputs)) if self.residual else None,
        ]
        return jax.tree.map(lambda array: jnp.asarray(array.astype(jnp.dtype(self.dtype))), arrays)

    def jit(self, backend):
        @jax.jit
        def run(x, weight, scale, bias, residual):
            return matmul(x, weight, backend, **options_of(self, scale, bias, residual))

        return run

    def check(self, backend):
        arrays = self.arrays()
        out = self.jit(backend)(*arrays)
        assert_is_product(out, self, *jax.tree.map(lambda array: np.asarray(array).astype(np.float64), arrays))


FUSED = {
    "norm": Case((1, 1), 1792, 64, norm=True),
    "gate": Case((2, 5), 384, 64, norm=True, gated=True),
    "residual": Case((1, 32), 1536, 64, residual=True, dtype="float16"),
    "residual, odd tokens": Case((3,), 512, 64, residual=True),
    "float16 norm": Case((64,), 128, 64, norm=True, gated=True, residual=True, dtype="float16"),
    "nothing to fuse": Case((1,), 320, 64),
    "GELU with a bias": Case((2,), 576, 64, norm=True, gated=True, bias=True, gelu=True, zero_centered=True),
    "logits": Case((2,), 128, 64, norm=True, result="float32"),
    "many tokens": Case((131,), 640, 64, norm=True, gated=True, bias=True),
    "many tokens with a residual": Case((65,), 128, 64, residual=True, dtype="float16"),
}
UNFUSED = {
    "ragged inputs": Case((2,), 160, 64, norm=True),
    "ragged outputs": Case((2,), 128, 72, norm=True),
    "float32": Case((1, 6), 128, 64, norm=True, gated=True, residual=True, dtype="float32"),
    "float32, one token": Case((1, 1), 128, 64, norm=True, bias=True, dtype="float32"),
}
FULL_SIZE = {
    "8B prefill gate": Case((2048,), 4096, 14336, norm=True, gated=True),
    "8B prefill down": Case((1000,), 14336, 4096, residual=True),
    "a head for many": Case((300,), 576, 49152, result="float32"),
    "8B qkv": Case((1,), 4096, 6144, norm=True),
    "8B gate": Case((10,), 4096, 14336, norm=True, gated=True),
    "8B down": Case((64,), 14336, 4096, residual=True),
    "7B gate, whose last band is short": Case((5,), 4096, 11008, norm=True, gated=True),
    "1B gate": Case((16,), 2048, 8192, norm=True, gated=True),
    "1B down": Case((8,), 8192, 2048, residual=True),
    "1B down, two groups of rows": Case((15,), 8192, 2048, residual=True),
    "one deep step": Case((15,), 512, 512, residual=True),
    "narrow gate": Case((15,), 512, 1024, norm=True, gated=True),
    "narrow qkv": Case((15,), 512, 1024, norm=True),
    "7B down": Case((61,), 11008, 4096, residual=True),
    "70B gate": Case((64,), 1024, 28672, norm=True, gated=True),
    "Qwen2.5-7B qkv": Case((33,), 3584, 4608, norm=True, bias=True),
    "biases, and a short last band": Case((5,), 4096, 11008, norm=True, gated=True, bias=True),
    "Gemma-3-27B gate": Case((1,), 5376, 21504, norm=True, gated=True, gelu=True, zero_centered=True),
    "Gemma-3-27B down": Case((32,), 21504, 5376),
    "SmolLM2-135M qkv": Case((1,), 576, 960, norm=True),
    "SmolLM2-135M out": Case((32,), 576, 576, residual=True),
    "SmolLM2-360M gate": Case((64,), 960, 2560, norm=True, gated=True),
    "Qwen2.5-7B gate": Case((1,), 3584, 18944, norm=True, gated=True),
    "Qwen2.5-7B down": Case((32,), 18944, 3584, residual=True),
}


@pytest.mark.parametrize("case", named(FUSED | UNFUSED))
def test_xla_matches_float64(case):
    case.check("xla")


@pytest.mark.parametrize("case", named(FUSED) + named(FULL_SIZE, pytest.mark.gpu))
def test_kernel_matches_float64(case):
    interpret = None if device_profile().is_hopper else plgpu.InterpretGPUParams(detect_races=True)
    with plgpu.force_gpu_interpret_mode(interpret):
        case.check("mosaic")


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(3, 64, (128, 64))] + [pytest.param(count, 4096, (8192, 4096, 64), marks=pytest.mark.gpu) for count in (1, 32)],
)
def test_weights_side_by_side_give_the_bits_of_each_alone(tokens, inputs, outputs):
    random = np.random.default_rng(0)
    shapes = (inputs,), (tokens, inputs), *((count, inputs) for count in outputs)
    scale, x, *weights = (random.standard_normal(shape, np.float32).astype(jnp.bfloat16) for shape in shapes)

    @jax.jit
    def both(x, weights, norm):
        return side_by_side(x, weights, "mosaic", norm), [matmul(x, each, "mosaic", norm=norm) for each in weights]

    interpret = None if device_profile().is_hopper else plgpu.InterpretGPUParams(detect_races=True)
    with plgpu.force_gpu_interpret_mode(interpret):
        together, alone = both(x, weights, Norm(scale, 1e-6))
    for found, expected in zip(together, alone, strict=True):
        np.testing.assert_array_equal(np.asarray(found, np.float32), np.asarray(expected, np.float32))


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_which_products_take_the_kernel_on_cuda(name):
    case = (FUSED | UNFUSED)[name]
    lowered = case.jit("mosaic").trace(*case.arrays()).lower(lowering_platforms=("cuda",))
    assert ("mosaic_gpu" in lowered.as_text()) == (name in FUSED)
