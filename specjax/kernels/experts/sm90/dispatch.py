"""Which kernels take a layer's experts. That follows the number of tokens, and changes no bit of a token's result."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.kernels.experts.grouped import collect
from specjax.kernels.experts.parts import ExpertActivation, Projection
from specjax.kernels.experts.sm90 import combine
from specjax.kernels.experts.sm90.group import group
from specjax.kernels.experts.sm90.matmul import matmul
from specjax.kernels.invariant import stored


def mix(
    x: Float[Array, "T H"],
    chosen: Int[Array, "T k"],
    weights: Float[Array, "T k"],
    up: Projection,
    activation: ExpertActivation,
    down: Projection,
    residual: Float[Array, "T H"] | None,
) -> Float[Array, "T H"]:
    tokens, top_k = chosen.shape
    if tokens == 1 and top_k <= combine.MOST_CHOICES:
        # Each choice is a tile already, so there is nothing to group.
        inner = matmul(x[None], up, chosen[0], None, activation=activation)
        row = None if residual is None else residual[0]
        return combine.matmul_and_sum(inner, down, chosen[0], weights[0], row)[None]

    tiles, experts, used, places = group(x, chosen, num_experts=up.experts)
    inner = matmul(tiles, up, experts, used, activation=activation)
    results = collect(matmul(inner, down, experts, used, activation=None), places)
    added = None if residual is None else stored(residual)
    return stored(combine.weighted_sum(jnp.unstack(results, axis=1), jnp.unstack(weights[..., None], axis=1), added))
