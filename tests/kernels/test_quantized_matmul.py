"""`matmul` with a quantized weight, on both back ends, against a plain product.

Without a Hopper GPU the kernel is lowered for CUDA, and small cases run in the interpreter. That has neither PTX nor
clusters, so `move_bits` and the sum over two blocks run only on the GPU.
"""

import dataclasses
import itertools

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from specjax.kernels.device import device_profile
from specjax.kernels.matmul.fused import matmul
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.sm90 import codes as sm90_codes
from specjax.kernels.matmul.sm90 import plan as sm90_plan
from tests.devices import pretend_device
from tests.kernels.products import assert_is_product, options_of
from tests.parameters import named

CODES = {"int8": np.int8, "fp8": jnp.float8_e4m3fn, "int4": np.uint8}


def unpacked(kind, rows, inputs, group):
    """Every code is as likely as any other, but for fp8's two NaNs."""
    rng = np.random.default_rng(0)
    shape = (rows, inputs // (group or inputs))
    codes = rng.integers(0, 16 if kind == "int4" else 256, (rows, inputs), np.uint8)
    if kind == "fp8":
        codes[codes & 0x7F == 0x7F] = 0
    scales = rng.uniform(0.5, 1.5, shape) / np.sqrt(inputs) / (6 if kind == "int4" else 80)
    zeros = rng.integers(0, 17, shape).astype(np.float32) if kind == "int4" else None
    return codes.view(CODES[kind]), scales.astype(np.float16).astype(np.float32), zeros


def values(codes, scales, zeros):
    groups = codes.astype(np.float32).reshape(*scales.shape, -1) - (0 if zeros is None else zeros[..., None])
    return (groups * scales[..., None]).reshape(codes.shape)


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    tokens: tuple[int, ...]
    inputs: int
    outputs: int
    group: int | None = None
    norm: bool = False
    gated: bool = False
    residual: bool = False
    bias: bool = False
    dtype: str = "bfloat16"
    result: str | None = None
    gelu: bool = False
    zero_centered: bool = False

    def arrays(self):
        rng, rows = np.random.default_rng(1), self.outputs * (1 + self.gated)
        arrays = [
            rng.standard_normal((*self.tokens, self.inputs)) * rng.uniform(0.2, 2, (*self.tokens, 1)),
            rng.standard_normal(self.inputs) if self.norm else None,
            rng.standard_normal(rows) if self.bias else None,
            rng.standard_normal((*self.tokens, self.outputs)) if self.residual else None,
        ]
        weight = unpacked(self.kind, rows, self.inputs, self.group)
        return weight, *jax.tree.map(lambda array: array.astype(jnp.dtype(self.dtype)), arrays)

    def jit(self, backend):
        @jax.jit
        def run(weight, x, scale, bias, residual):
            return matmul(x, QuantizedMatrix.of(*weight), backend, **options_of(self, scale, bias, residual))

        return run

    def check(self, backend):
        weight, *arrays = self.arrays()
        out = self.jit(backend)(weight, *arrays)
        x, scale, bias, residual = jax.tree.map(lambda array: array.astype(np.float32), arrays)
        assert_is_product(out, self, x, values(*weight), scale, bias, residual)

    def takes_kernel(self):
        return "mosaic_gpu" in self.jit("mosaic").trace(*self.arrays()).lower(lowering_platforms=("cuda",)).as_text()


FUSED = {
    "int4 gate": Case("int4", (2, 5), 768, 64, 64, norm=True, gated=True, residual=True),
    "int8 logits": Case("int8", (1, 1), 640, 80, result="float32"),
    "int4 in spans of 64": Case(
        "int4", (2,), 576, 64, 64, norm=True, gated=True, bias=True, gelu=True, zero_centered=True
    ),
}
RARER = {
    "many tokens": Case("int8", (65,), 1280, 64, norm=True),
    "normed beforehand": Case("int8", (17,), 1280, 64, norm=True, bias=True),
    "int4, an odd number of spans": Case("int4", (2,), 384, 64, 128),
    "int8 in steps of 64": Case("int8", (8,), 320, 64, residual=True),
    "fp8 blocks": Case("fp8", (24,), 384, 64, 128, norm=True, residual=True, dtype="float16"),
    "fp8 with a bias": Case("fp8", (3,), 128, 64, norm=True, gated=True, residual=True, bias=True),
    "int4 rows": Case("int4", (64,), 256, 64, residual=True, dtype="float16"),
    "int4 in groups of 32": Case("int4", (1,), 512, 80, 32, gated=True),
    "int8 in float16": Case("int8", (8,), 128, 64, dtype="float16"),
}
UNFUSED = {
    "ragged inputs": Case("int4", (2,), 160, 64, 32),
    "ragged outputs": Case("fp8", (2,), 128, 72),
    "small groups": Case("int4", (2,), 256, 64, 16),
    "float32, in bands on a CPU": Case("int4", (2, 3), 256, 320, 128, gated=True, bias=True, dtype="float32"),
}
LLAMA_8B = {
    "qkv": {"inputs": 4096, "outputs": 6144, "norm": True},
    "out": {"inputs": 4096, "outputs": 4096, "residual": True},
    "gate": {"inputs": 4096, "outputs": 14336, "norm": True, "gated": True},
    "down": {"inputs": 14336, "outputs": 4096, "residual": True},
}
FULL_SIZE = {
    f"8B {name}, {kind}, {tokens}": Case(kind, (tokens,), group=128 if kind == "int4" else None, **shape)
    for (name, shape), kind, tokens in itertools.product(LLAMA_8B.items(), CODES, (1, 10, 32, 64))
} | {
    "8B head": Case("int8", (32,), 4096, 128256, result="float32"),
    "an eighth of the 8B head": Case("int8", (1,), 4096, 16032, result="float32"),
    "drafter's head": Case("int8", (10,), 4096, 32000, result="float32"),
    "drafter's qkv": Case("int8", (10,), 8192, 6144),
    "drafter's taps": Case("int8", (9,), 12288, 4096),
    "70B qkv": Case("int4", (1,), 8192, 10240, 128, norm=True),
    "70B out": Case("int4", (10,), 8192, 8192, 128, residual=True),
    "70B gate": Case("int4", (32,), 8192, 28672, 128, norm=True, gated=True),
    "70B down": Case("int4", (64,), 28672, 8192, 128, residual=True),
    "8B down in groups of 32": Case("int4", (61,), 14336, 4096, 32, residual=True),
    "7B down, in uneven shares": Case("int4", (5,), 11008, 4096, 64, residual=True, dtype="float16"),
    "Qwen2.5-7B qkv": Case("int4", (15,), 3584, 4608, 128, norm=True, bias=True),
    "Gemma-3-1B gate": Case("int4", (1,), 1152, 6912, 128, norm=True, gated=True, gelu=True, zero_centered=True),
    "GLM-4-9B down": Case("int4", (32,), 13696, 4096, 128, residual=True),
    "SmolLM2-135M gate": Case("int4", (1,), 576, 1536, 64, norm=True, gated=True),
    "SmolLM2-135M head": Case("int8", (10,), 576, 49152, result="float32"),
    "SmolLM2-360M out": Case("fp8", (64,), 960, 960, residual=True, bias=True),
    "Qwen3-8B gate": Case("fp8", (16,), 4096, 12288, 128, norm=True, gated=True),
}


def move_bits(words, left, mask, ones, layout):
    words = words.view(jnp.uint16)
    return (words << left if left > 0 else words >> -left) & mask | ones


@pytest.mark.parametrize(
    ("kind", "inputs", "group"), [("int8", 384, None), ("fp8", 6, 2), ("int4", 192, 32), ("int4", 6, None)]
)
def test_packing_loses_nothing(kind, inputs, group):
    weight = unpacked(kind, 5, inputs, group)
    packed, again, dense = jax.jit(lambda: ((p := QuantizedMatrix.of(*weight)), p.unpack(), p.dense(jnp.float32)))()
    assert (packed.kind, packed.shape) == (kind, (5, inputs))
    assert packed.codes.nbytes == 5 * inputs // (2 if kind == "int4" else 1)
    for got, want in zip(jax.tree.leaves(again), jax.tree.leaves(weight), strict=True):
        assert got.dtype == want.dtype
        assert np.asarray(got).tobytes() == want.tobytes()
    np.testing.assert_array_equal(dense, values(*weight))


@pytest.mark.parametrize("case", named(FUSED | UNFUSED) + named(RARER, pytest.mark.slow))
def test_xla_matches_reference(case):
    case.check("xla")


@pytest.mark.parametrize("case", named(FUSED) + named(RARER, pytest.mark.slow) + named(FULL_SIZE, pytest.mark.gpu))
def test_kernel_matches_reference(case, monkeypatch):
    if device_profile().is_hopper:
        assert case.takes_kernel()
        return case.check("mosaic")
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter runs this kernel from JAX 0.12 on")
    choose, workers = sm90_plan.choose, sm90_plan.workers

    def few_workers(*arguments):
        # The interpreter needs a core for each warpgroup.
        chosen = workers(*arguments)
        return chosen._replace(blocks=1, threads=min(chosen.threads * chosen.blocks, 2))

    def small_plan(*arguments):
        # Few stages make a small case reuse them.
        plan = choose(*arguments)
        return plan._replace(stages=min(plan.stages, 2))

    monkeypatch.setattr(sm90_plan, "workers", few_workers)
    monkeypatch.setattr(sm90_plan, "choose", small_plan)
    monkeypatch.setattr(sm90_codes, "move_bits", move_bits)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        case.check("mosaic")


@pytest.mark.parametrize("case", named(FUSED | UNFUSED) + named(RARER, pytest.mark.slow))
def test_which_products_take_the_kernel_on_cuda(case):
    assert case.takes_kernel() == (case not in UNFUSED.values())


def test_every_product_that_the_kernel_takes_has_a_plan():
    for tokens, steps, bands, group, halves in itertools.product(
        (1, 16, 63), (1, 5, 43, 64, 128), (1, 96, 448), (32, 128), (1, 2)
    ):
        rows, inputs = 64 * bands * halves, 256 * steps
        if halves * inputs // group <= 512:
            like = jax.ShapeDtypeStruct
            groups = (inputs // group, rows)
            weight = QuantizedMatrix(
                like((rows, inputs // 4), jnp.uint16), like(groups, jnp.float16), like(groups, jnp.uint16)
            )
            x = like((tokens, inputs), jnp.bfloat16)
            plan = sm90_plan.choose(x, weight, tokens <= 16, True, halves, jnp.float32)
            workers = sm90_plan.workers(weight, halves)
            assert plan.workers == workers if plan else tokens > 1  # more tokens are then taken in halves
            assert workers.blocks * workers.threads <= steps
            assert workers.groups(weight) <= 256  # the most that one copy takes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU adds the workspace of its products")
@pytest.mark.parametrize(("tokens", "width", "matrices"), [(1, 512, 1), (1, 1024, 0.25), (65, 512, 1)])
def test_a_loop_keeps_its_weights_packed(tokens, width, matrices):
    """At most one matrix is unpacked at a time, and for few tokens only a band of a large one."""

    def loop(x, weights, rounds):
        def layers(_, x):
            for weight in weights:
                x = matmul(x, weight, "xla")
            return x

        return lax.fori_loop(0, rounds, layers, x)

    weight = jax.eval_shape(QuantizedMatrix.of, *unpacked("int8", width, width, None))
    x = np.zeros((tokens, width), np.float32)
    extra = jax.jit(loop).lower(x, [weight] * 3, 2).compile().memory_analysis().temp_size_in_bytes
    assert extra <= 1.1 * matrices * 4 * width**2 + 3 * x.nbytes


@pytest.mark.parametrize(
    "case",
    [
        Case("int8", (1, 1), 384, 8, norm=True, gated=True, dtype="float32"),
        Case("fp8", (2,), 256, 8, 128, result="float32"),
        Case("int4", (2, 1), 256, 8, 32, residual=True, dtype="float32"),
        Case("int4", (1,), 48, 8, 16, dtype="float32"),
        Case("int4", (1,), 256, 8, 16, dtype="float32"),
    ],
)
def test_a_gpus_xla_form(case, monkeypatch):
    pretend_device(monkeypatch, platform="gpu")
    case.check("xla")
