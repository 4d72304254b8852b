"""The experts layer against a plain one that runs every expert for every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax.engine.setup.weights import cast
from specjax.errors import ConfigError
from specjax.kernels.experts.grouped import Groups
from specjax.kernels.experts.parts import by_channel
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.families.gpt_oss import ClampedGate
from specjax.model.layers.experts import Experts, Gated, MixtureOfExperts, ReluSquared
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.router import NO_EXPERT, ExpertSizes, Routing, SigmoidRouter, SoftmaxRouter, largest
from specjax.model.quantize import quantize

H = 32
SIZES = ExpertSizes(count=6, top_k=3, width=16)
KINDS = {
    "softmax": (SoftmaxRouter, {}, Gated()),
    "softmax over all": (SoftmaxRouter, {"normalize": False, "bias": True}, ClampedGate(1.7, 2.0)),
    "sigmoid": (SigmoidRouter, {"scale": 2.5}, ReluSquared()),
}


def mixture(kind="softmax"):
    def create():
        router, options, activation = KINDS[kind]
        experts = Experts(H, SIZES, activation, jnp.float32, nnx.Rngs(0), bias=True)
        routing = router(H, SIZES, jnp.float32, nnx.Rngs(0), **options)
        return MixtureOfExperts(RMSNorm(H, 1e-6, jnp.float32), routing, experts)

    random = np.random.default_rng(0)
    return jax.tree.map(lambda like: jnp.asarray(random.normal(0, 0.4, like.shape), like.dtype), nnx.eval_shape(create))


def tokens(count, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(1).standard_normal((1, count, H)), dtype)


def layer(model, x, live=None):
    return model(x, "xla", residual=x, live=live)


def plain(model, x):
    def every(linear, x):
        weight = linear.matrix()
        weight = weight.dense(jnp.float32) if isinstance(weight, QuantizedMatrix) else weight
        product = jnp.einsum("bqek,enk->bqen", x, weight.reshape(SIZES.count, -1, x.shape[-1]), precision="highest")
        return product + linear.bias[...].reshape(SIZES.count, -1)

    router, experts, normed = model.router, model.experts, model.norm(x)
    logits = router.linear(normed, "xla")
    is_sigmoid = isinstance(router, SigmoidRouter)
    scores = jax.nn.sigmoid(logits) if is_sigmoid else jax.nn.softmax(logits)
    ranked = scores + router.correction[...] if is_sigmoid else scores
    weights = jnp.where(ranked >= jnp.sort(ranked)[..., -SIZES.top_k, None], scores, 0)
    if router.normalize:
        weights /= weights.sum(axis=-1, keepdims=True)
    wide = every(experts.up, jnp.repeat(normed[:, :, None], SIZES.count, axis=2))
    inner = experts.activation(*by_channel(experts.activation.pairing, wide))
    return x + (router.scale if is_sigmoid else 1) * (weights[..., None] * every(experts.down, inner)).sum(axis=2)


def with_gradients(function, model, x):
    def run(model, x):
        y, pull = jax.vjp(function, model, x)
        return y, pull(jnp.cos(y))

    return jax.tree.leaves(jax.jit(run)(model, x))


@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients_match_the_plain_layer(kind):
    model, x = mixture(kind), tokens(61)
    for found, expected in zip(with_gradients(layer, model, x), with_gradients(plain, model, x), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * max(1, np.abs(expected).max()))


def test_quantized_experts_stay_packed_and_the_router_stays_whole():
    model, x = quantize(mixture(), "int4"), tokens(5)
    assert model.experts.up.matrix().kind == model.experts.down.matrix().kind == "int4"
    assert not isinstance(model.router.linear.matrix(), QuantizedMatrix)

    def run(function):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(model, x)).sum()))(x)

    for found, expected in zip(run(layer), run(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["softmax", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(KINDS)[1:])])
def test_a_token_has_the_same_bits_among_any_others(kind):
    model, x = cast(mixture(kind), jnp.bfloat16), tokens(300, jnp.bfloat16)
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        run = jax.jit(layer)
        whole = np.asarray(run(model, x))
        for count in (1, 20):
            parts = [run(model, part) for part in np.split(np.asarray(x), 300 // count, axis=1)]
            np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole)
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def test_experts_that_were_not_chosen_are_not_read():
    experts, x = mixture().experts, tokens(2)
    routing = Routing(jnp.array([[[4, 1, 2], [NO_EXPERT] * 3]]), jnp.ones((1, 2, 3)))
    run = jax.jit(lambda experts: experts(x, routing, "xla"))
    expected = run(experts)
    unchosen = np.array([0, 3, 5])
    poisoned = jax.tree.map(lambda a: a.reshape(SIZES.count, -1).at[unchosen].set(jnp.nan).reshape(a.shape), experts)
    np.testing.assert_array_equal(run(poisoned), expected)
    assert expected[0, 0].all() and not expected[0, 1].any()


def test_the_program_has_no_sort():
    text = jax.jit(layer).lower(mixture(), tokens(5)).as_text()
    assert "stablehlo.sort" not in text and "top_k" not in text


@pytest.mark.parametrize(("count", "awake"), [(1, 64), (9, 64), (200, 64), (200, 4), (33, 5)])
def test_tiles_hold_each_choice_once_and_grow_with_the_choices(count, awake):
    random = np.random.default_rng(0)
    chosen = np.array([random.permutation(awake)[:4] for _ in range(count)])
    chosen[1::7, 1] = NO_EXPERT
    chosen[2::7, 2] = 64
    groups = jax.device_get(jax.jit(Groups.of, static_argnums=1)(chosen, 64))
    tiles, height = groups.tokens.shape
    real = (chosen >= 0) & (chosen < 64)
    places = groups.places[real]
    assert np.all(groups.places[~real] == tiles * height) and len(set(places)) == real.sum()
    np.testing.assert_array_equal(groups.experts[places // height], chosen[real])
    np.testing.assert_array_equal(groups.tokens.ravel()[places], np.nonzero(real)[0])
    assert groups.used == np.ceil(np.bincount(chosen[real]) / height).sum() == places.max() // height + 1
    assert tiles * height <= chosen.size + min(64, chosen.size) * height


def test_ties_go_to_the_lower_id_and_no_scores_give_an_expert_twice():
    scores = np.array([[1, 3, 3, 0, 3, 3], [np.nan] * 6, [-np.inf] * 6], np.float32)
    assert jax.jit(largest, static_argnums=1)(scores, 3).tolist() == [[1, 2, 4], [0, 1, 2], [0, 1, 2]]


def test_the_correction_stays_in_float32():
    model = cast(mixture("sigmoid"), jnp.bfloat16)
    assert (model.router.correction.dtype, model.router.linear.weight.dtype) == (jnp.float32, jnp.bfloat16)


def test_more_choices_than_experts_are_refused():
    with pytest.raises(ConfigError, match="3 of 2 experts"):
        ExpertSizes(2, 3, 16)
