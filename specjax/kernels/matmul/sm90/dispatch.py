"""Which kernel takes a matmul. That follows the number of tokens, and changes no bit of a token's result.

Tensor cores give the same sum whatever the tile, the token's place in it or the operand's side. So every kernel takes
a weight's inputs in order, in the same `segments`, and shares the steps around the sum; see `formula.py`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.activations import Activation
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.matmul.sm90 import dense, plan, quantized, tiled
from specjax.kernels.matmul.sm90.prenorm import prenorm
from specjax.kernels.norm import Norm
from specjax.kernels.sm90 import in_eights

_FEW_TOKENS = 64  # up to here, a matmul is bound by reading its weight
_MOST_NORMED = 16  # tokens that each block of the quantized kernel can afford to norm for itself


def matmul(
    x: Float[Array, "... K"],
    weight: Weight,
    norm: Norm | None,
    bias: Float[Array, " N"] | None,
    gate: Activation | None,
    residual: Float[Array, "... M"] | None,
    dtype: jnp.dtype,
) -> Float[Array, "... M"]:
    # The kernels divide by the norm last, and float16 lacks the range for what comes before.
    if norm is not None and x.dtype == jnp.float16:
        x = norm(x)
        norm = None
    flat, added = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, residual))
    if len(flat) > _FEW_TOKENS:
        y = _many(flat, weight, norm, bias, gate, added, dtype)
    elif isinstance(weight, QuantizedMatrix):
        y = _few_by_quantized(flat, weight, norm, bias, gate, added, dtype)
    else:
        y = dense.matmul(flat, weight, norm, bias, added, gate=gate, dtype=dtype)
    return y.reshape(*x.shape[:-1], -1)


def side_by_side(x: Float[Array, "... K"], weights: Sequence[Weight], norm: Norm | None) -> list[Float[Array, "... _"]]:
    flat = x.reshape(-1, x.shape[-1])
    if len(flat) > _FEW_TOKENS or any(isinstance(weight, QuantizedMatrix) for weight in weights):
        return [matmul(x, weight, norm, None, None, None, x.dtype) for weight in weights]
    if norm is not None and x.dtype == jnp.float16:
        flat = norm(flat)
        norm = None
    return [y.reshape(*x.shape[:-1], -1) for y in dense.side_by_side(flat, list(weights), norm)]


def _few_by_quantized(
    x: Float[Array, "T K"],
    weight: QuantizedMatrix,
    norm: Norm | None,
    bias: Float[Array, " N"] | None,
    gate: Activation | None,
    residual: Float[Array, "T M"] | None,
    dtype: jnp.dtype,
) -> Float[Array, "T M"]:
    halves = 1 if gate is None else 2
    norms_itself = norm is not None and len(x) <= _MOST_NORMED
    if plan.choose(x, weight, norms_itself, bias is not None, halves, dtype) is None:
        parts = []
        for rows in (slice(len(x) // 2), slice(len(x) // 2, None)):
            added = None if residual is None else residual[rows]
            parts.append(_few_by_quantized(x[rows], weight, norm, bias, gate, added, dtype))
        return jnp.concatenate(parts)
    if norm is None or norms_itself:
        return quantized.matmul(x, weight, norm, None, bias, residual, gate=gate, dtype=dtype)
    scaled, factors = prenorm(in_eights(x), norm, segments=plan.workers(weight, halves).segments(x.shape[1]))
    return quantized.matmul(scaled[: len(x)], weight, None, factors, bias, residual, gate=gate, dtype=dtype)


def _many(
    x: Float[Array, "T K"],
    weight: Weight,
    norm: Norm | None,
    bias: Float[Array, " N"] | None,
    gate: Activation | None,
    residual: Float[Array, "T M"] | None,
    dtype: jnp.dtype,
) -> Float[Array, "T M"]:
    tokens, inputs = x.shape
    x, residual = jax.tree.map(in_eights, (x, residual))
    segments: tuple[int, ...] = (0, inputs)
    scales = None
    if isinstance(weight, QuantizedMatrix):
        # Unless the weight seems to depend on the tokens, XLA unpacks every layer before the decode loop starts.
        x, quantized_weight = lax.optimization_barrier((x, weight))
        segments = plan.workers(quantized_weight, 1 if gate is None else 2).segments(inputs)
        weight, scales = quantized_weight.operand(x.dtype)
    factors = None
    if norm is not None:
        x, factors = prenorm(x, norm, segments=segments)
    y = tiled.matmul(x, weight, scales, factors, bias, residual, segments=segments, gate=gate, dtype=dtype)
    return y[:tokens]
