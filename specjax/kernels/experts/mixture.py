"""Each token through its chosen experts, and the weighted sum of their results."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.kernels.choice import Backend
from specjax.kernels.experts.choice import choose_experts
from specjax.kernels.experts.grouped import Groups, collect, grouped_matmul
from specjax.kernels.experts.parts import ExpertActivation, Projection, by_channel
from specjax.kernels.invariant import stored, sum_in_order
from specjax.kernels.native import matmul as native


def mix(
    x: Float[Array, "T H"],
    chosen: Int[Array, "T k"],
    weights: Float[Array, "T k"],
    up: Projection,
    activation: ExpertActivation,
    down: Projection,
    residual: Float[Array, "T H"] | None,
    backend: Backend,
) -> Float[Array, "T H"]:
    """A token's experts must differ, and an id outside the range chooses none. No other expert's weights are read.

    In 16 bits, a token's result has the same bits however many tokens there are.
    """
    if choose_experts(backend, x.dtype, up, down).backend == "mosaic":
        from specjax.kernels.experts.sm90 import dispatch  # Pallas takes a second to import

        return dispatch.mix(x, chosen, weights, up, activation, down, residual)

    groups = Groups.of(chosen, up.experts)
    raised = _multiply(groups.spread(x), up, groups, backend)
    inner = activation(*by_channel(activation.pairing, raised)).astype(x.dtype)
    total = sum_in_order(collect(_multiply(inner, down, groups, backend), groups.places) * weights[..., None], axis=1)
    if residual is not None:
        total = total + stored(residual)
    return stored(total.astype(x.dtype))


def _multiply(
    x: Float[Array, "tiles M K"], projection: Projection, groups: Groups, backend: Backend
) -> Float[Array, "tiles M N"]:
    """With the bias, in float32."""
    if backend == "native":
        y = native.grouped_matmul(x, projection.weight, projection.outputs, groups.experts, groups.filled)
    else:
        y = grouped_matmul(x, projection.weight, groups)
    y = y.astype(jnp.float32)
    if projection.bias is None:
        return y
    return y + projection.bias.reshape(projection.experts, 1, -1)[groups.experts]
