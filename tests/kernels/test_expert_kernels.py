"""The kernels for a mixture of experts, against XLA.

Without a Hopper GPU they are lowered for CUDA, and small cases run in the interpreter. That has no PTX, clusters
or reshaped references, so the bit tricks, the sums over blocks and `neighbours` run only on the GPU.
"""

import contextlib
import dataclasses
import functools

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import COMPILER_OPTIONS
from specjax.kernels.device import device_profile
from specjax.kernels.experts.choice import choose_experts, choose_router
from specjax.kernels.experts.grouped import Groups
from specjax.kernels.experts.parts import by_channel
from specjax.kernels.experts.sm90 import matmul as multiplying
from specjax.kernels.experts.sm90 import plan as planning
from specjax.kernels.experts.sm90 import route as routing
from specjax.kernels.experts.sm90.group import group
from specjax.kernels.matmul.sm90 import codes
from specjax.model.layers.router import NO_EXPERT, Routing
from specjax.model.quantize import quantize
from tests.devices import skip_without_interpreter
from tests.kernels.mixtures import Case
from tests.kernels.products import TOLERANCE
from tests.kernels.test_quantized_matmul import move_bits
from tests.parameters import named

SMALL = {
    "gated": Case(128, 4, 2, 64),
    "mxfp4": Case(192, 3, 2, 64, "mxfp4", 32, "clamped", "biased", bias=True),
}
RARER = {
    "ungated": Case(192, 72, 3, 128, activation="relu", router="sigmoid", dtype="float16"),
    "int4": Case(256, 5, 2, 128, "int4", 64, "gelu", "over all", zero_centered=True),
    "int4 by row": Case(128, 4, 2, 128, "int4", dtype="float16"),
    "int8": Case(128, 12, 2, 192, "int8", bias=True),
    "fp8 in groups": Case(256, 4, 2, 128, "fp8", 128),
    "mxfp4 in float16": Case(128, 4, 2, 128, "mxfp4", 32, dtype="float16"),
}
FULL_SIZE = {
    "Qwen3-30B-A3B": Case(2048, 128, 8, 768),
    "gpt-oss-20b": Case(2880, 32, 4, 2880, "mxfp4", 32, "clamped", "biased", bias=True),
    "Qwen3-30B-A3B in int4": Case(2048, 128, 8, 768, "int4", 128),
    "Qwen3-Next in fp8": Case(2048, 512, 10, 512, "fp8"),
    "Nemotron-3-Nano": Case(2688, 128, 6, 1856, activation="relu", router="sigmoid"),
    "Mixtral in int8": Case(4096, 8, 2, 14336, "int8", dtype="float16"),
}
CASES = named(SMALL) + named(RARER, pytest.mark.slow) + named(FULL_SIZE, pytest.mark.gpu)
jit = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)


@contextlib.contextmanager
def kernels(monkeypatch):
    if device_profile().is_hopper:
        yield
        return
    skip_without_interpreter()
    choose = planning.choose

    def small_plan(*arguments):
        # A small case then reuses its stages, and gives a block several bands.
        return choose(*arguments)._replace(stages=2, blocks=2)

    def copy_bits(words, right, mask, factor, kept, layout):
        return (words >> right & mask) * factor & kept

    def neighbours(product, width, is_lone):
        return by_channel("neighbours", product[0 if is_lone else slice(None), : 2 * width])

    monkeypatch.setattr(multiplying, "neighbours", neighbours)
    monkeypatch.setattr(planning, "choose", small_plan)
    monkeypatch.setattr(routing, "router_blocks", lambda _: 1)
    monkeypatch.setattr(codes, "move_bits", move_bits)
    monkeypatch.setattr(codes, "copy_bits", copy_bits)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield


@functools.lru_cache(1)
def layer_of(case):
    return jax.jit(case.layer)(jax.random.key(0))


def tokens_of(case, count):
    return jax.jit(case.tokens, static_argnums=1)(jax.random.key(1), count)


def assert_close(found, expected, dtype):
    found, expected = (np.asarray(each).astype(np.float32) for each in (found, expected))
    assert np.all(np.linalg.norm(found - expected, axis=-1) <= TOLERANCE[dtype] * np.linalg.norm(expected, axis=-1))


def check_experts(case, count):
    """Some choices are of no expert, and the last expert, which no token chooses, has NaN for weights or scales."""
    random = np.random.default_rng(0)
    chosen = np.array([[random.permutation(case.experts - 1)[: case.top_k] for _ in range(count)]], np.int32)
    chosen[0, 1::5, 0] = NO_EXPERT
    if case.top_k > 1:
        chosen[0, ::3, 1] = case.experts
    routing = Routing(chosen, random.uniform(0.2, 1, chosen.shape).astype(np.float32))

    def poisoned(array):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        axis = int(case.scheme is not None and array.ndim == 2)
        is_last = jax.lax.broadcasted_iota(int, array.shape, axis) >= array.shape[axis] // case.experts * (
            case.experts - 1
        )
        return jnp.where(is_last, jnp.nan, array)

    def run(experts, x, routing, backend):
        return jax.tree.map(poisoned, experts)(x, routing, backend, residual=x / 8)

    experts, x = layer_of(case).experts, tokens_of(case, count)
    found, expected = (jit(run, static_argnums=3)(experts, x, routing, backend) for backend in ("mosaic", "xla"))
    assert_close(found, expected, case.dtype)


@pytest.mark.parametrize("case", CASES)
def test_experts_match_xla(case, monkeypatch):
    with kernels(monkeypatch):
        if device_profile().is_hopper:
            for count in (1, 5, 300):
                check_experts(case, count)
        else:
            check_experts(case, 11)


@pytest.mark.parametrize("case", [named(SMALL)[1], *named(RARER, pytest.mark.slow)[:1]])
def test_a_lone_token_matches_xla(case, monkeypatch):
    with kernels(monkeypatch):
        check_experts(dataclasses.replace(case, top_k=1), 1)


@pytest.mark.slow
def test_tall_tiles_match_xla(monkeypatch):
    with kernels(monkeypatch):
        check_experts(Case(192, 20, 8, 64, activation="clamped", bias=True), 70)


@pytest.mark.parametrize("case", CASES)
def test_routing_matches_xla(case, monkeypatch):
    layer, x = layer_of(case), tokens_of(case, 11)
    live = np.arange(11)[None] != 4
    run = jit(lambda layer, x, live, backend: layer.router(x, layer.norm, backend, live), static_argnums=3)
    with kernels(monkeypatch):
        normed, found = run(layer, x, live, "mosaic")
    assert_close(normed, run(layer, x, live, "xla")[0], case.dtype)

    # From the same normed tokens, as another rounding of them may change a close choice.
    route = jit(lambda router, normed: router.route(router.linear(normed, "xla", dtype=jnp.float32)))
    expected = route(layer.router, normed)
    np.testing.assert_array_equal(found.experts, np.where(live[..., None], expected.experts, NO_EXPERT))
    np.testing.assert_allclose(found.weights, expected.weights, rtol=1e-4)


@pytest.mark.parametrize("value", [0, pytest.param(np.nan, marks=pytest.mark.slow)])
def test_ties_go_to_the_lower_id_and_no_expert_comes_twice(value, monkeypatch):
    case = SMALL["gated"]
    x = jnp.full((1, 1, case.hidden), value, case.dtype)
    with kernels(monkeypatch):
        _, found = jit(lambda layer, x: layer.router(x, layer.norm, "mosaic"))(layer_of(case), x)
    assert found.experts.tolist() == [[[0, 1]]]
    np.testing.assert_array_equal(found.weights, np.full((1, 1, 2), 0.5 + value))


@pytest.mark.slow
def test_the_kernel_groups_as_xla_does(monkeypatch):
    random = np.random.default_rng(0)
    chosen = np.array([random.permutation([-1, 0, 3, 65, 69, 70])[:3] for _ in range(37)], np.int32)
    x = jnp.asarray(random.standard_normal((37, 64)), jnp.bfloat16)
    with kernels(monkeypatch):
        tiles, experts, (used,), places = jax.device_get(group(x, chosen, num_experts=70))
    expected = jax.device_get(Groups.of(chosen, 70, multiple=8))
    assert used == expected.used > 4
    np.testing.assert_array_equal(experts[:used], expected.experts[:used])
    np.testing.assert_array_equal(places, expected.places)
    is_filled = expected.tokens < len(x)
    np.testing.assert_array_equal(tiles[is_filled], x[expected.tokens[is_filled]])


@pytest.mark.gpu
@pytest.mark.parametrize("case", named(SMALL | RARER | FULL_SIZE))
def test_a_token_has_the_same_bits_among_any_others(case):
    layer, x = layer_of(case), np.asarray(tokens_of(case, 1100))
    run = jit(lambda layer, x: layer(x, "mosaic", residual=x))
    whole = np.asarray(run(layer, x))
    assert np.isfinite(whole.astype(np.float32)).all()
    for count in (1, 5, 32, 70):
        for start in range(0, 8 * count, count):
            np.testing.assert_array_equal(run(layer, x[:, start : start + count]), whole[:, start : start + count])


@pytest.mark.parametrize(("count", "launches"), [(1, 3), pytest.param(32, 4, marks=pytest.mark.slow)])
def test_a_layer_is_a_few_kernels_on_cuda(count, launches):
    case = FULL_SIZE["gpt-oss-20b"]
    layer = jax.eval_shape(case.layer, jax.random.key(0))
    x = jax.ShapeDtypeStruct((1, count, case.hidden), case.dtype)
    lowered = (
        jax.jit(lambda layer, x: layer(x, "mosaic", residual=x)).trace(layer, x).lower(lowering_platforms=("cuda",))
    )
    assert lowered.as_text().count("custom_call @mosaic_gpu") == launches
    assert "stablehlo.while" not in lowered.as_text()


@pytest.mark.parametrize(
    ("case", "scheme", "reason"),
    [
        (Case(128, 4, 2, 64), "nvfp4", "not nvfp4"),
        (Case(128, 4, 2, 64), "int8-asym", "not int8-asym"),
        (Case(128, 4, 2, 96), None, "multiple of 64 inputs, not 96"),
        (Case(128, 4, 2, 64, "int4", 16), None, "not 16"),
        (Case(128, 4, 2, 64, dtype="float32"), None, "not float32"),
    ],
)
def test_other_experts_say_why_they_run_in_xla(case, scheme, reason):
    layer = jax.eval_shape(case.layer, jax.random.key(0))
    experts = (quantize(layer, scheme) if scheme else layer).experts
    choice = choose_experts("mosaic", case.dtype, *experts.projections())
    assert choice.backend == "xla" and reason in choice.reason


@pytest.mark.parametrize(("shape", "reason"), [((8, 96), "not 96"), ((2048, 64), "not 2048"), ((8, 1088), "1088")])
def test_other_routers_say_why_they_run_in_xla(shape, reason):
    choice = choose_router("mosaic", "bfloat16", jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    assert choice.backend == "xla" and reason in choice.reason
