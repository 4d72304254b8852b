import jax
import jax.numpy as jnp
import pytest

from specjax.train.fitting.arithmetic import TimedStep, arithmetic_share, matmul_operations


def layer(x, weight):
    return jnp.einsum("bti,io->bto", x, weight)


def test_the_count_is_xlas_and_a_loops_passes_add_up():
    x, weights = jnp.ones((2, 3, 16)), jnp.ones((5, 16, 16))
    one = jax.jit(layer).lower(x, weights[0]).cost_analysis()["flops"]

    def loss(weights):
        return jax.lax.scan(lambda x, weight: (jax.jit(layer)(x, weight), None), x, weights)[0].sum()

    assert matmul_operations(jax.make_jaxpr(loss)(weights).jaxpr) == 5 * one
    assert matmul_operations(jax.make_jaxpr(jax.grad(loss))(weights).jaxpr) == 15 * one


def test_a_step_that_saved_a_checkpoint_does_not_lower_the_share():
    steps = [TimedStep([8, 32], 0.5), TimedStep([32, 32], 0.8), TimedStep([8, 8], 60.0)]
    assert arithmetic_share(steps, {8: 10, 32: 40}, best_rate=400) == pytest.approx(0.25)
