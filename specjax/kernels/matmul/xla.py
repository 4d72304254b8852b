"""`matmul` in plain XLA, for any device, dtype and shape."""

import math

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.activations import Activation, activate
from specjax.kernels.device import device_profile
from specjax.kernels.invariant import by_rows, is_half, stored
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight

_FEW_TOKENS = 64
_CPU_BAND = 128  # rows that are still in a CPU's cache when they have been unpacked


def multiply(x: Float[Array, "... K"], weight: Weight, dtype: DTypeLike) -> Float[Array, "... N"]:
    if not isinstance(weight, QuantizedMatrix):
        return _multiply(x, weight, dtype)
    # Unless the weight seems to depend on the tokens, XLA unpacks every layer before the decode loop starts.
    x, codes = lax.optimization_barrier((x, weight))
    rows = weight.shape[0]
    if not _is_thin_on_cpu(x) or rows % _CPU_BAND or rows <= 4 * _CPU_BAND:
        return _multiply(x, stored(codes.dense(x.dtype)), dtype)
    starts = jnp.arange(0, rows, _CPU_BAND)
    bands = lax.map(lambda start: _multiply(x, stored(codes.band(start, _CPU_BAND).dense(x.dtype)), dtype), starts)
    return jnp.moveaxis(bands, 0, -2).reshape(*x.shape[:-1], rows)


def finish(
    y: Float[Array, "... N"],
    bias: Float[Array, "*#tokens N"] | None,
    gate: Activation | None,
    residual: Float[Array, "... M"] | None,
) -> Float[Array, "... M"]:
    """The steps after the multiplication, with one rounding."""
    if bias is None and gate is None and residual is None:
        return stored(y)
    wide = y.astype(jnp.float32)
    if bias is not None:
        wide = wide + bias
    if gate is not None:
        first, second = jnp.split(wide, 2, axis=-1)
        wide = activate(gate, first) * second
    if residual is not None:
        wide = wide + stored(residual)
    return stored(wide.astype(y.dtype))


def _multiply(x: Float[Array, "... K"], weight: Float[Array, "N K"], dtype: DTypeLike) -> Float[Array, "... N"]:
    # A GPU would otherwise round float32 operands to TF32, and ids would depend on the shape of the batch.
    precision = None if is_half(x.dtype) else lax.Precision.HIGHEST

    def dot(x: Float[Array, "... K"]) -> Float[Array, "... N"]:
        if not _is_thin_on_cpu(x):
            return jnp.tensordot(x, weight, (-1, 1), precision=precision, preferred_element_type=dtype)
        # XLA's CPU matmul repacks its right operand, which for a few tokens costs more than the arithmetic. The
        # barrier keeps it from swapping the operands back.
        y = jnp.tensordot(weight, x, (1, -1), precision=precision, preferred_element_type=dtype)
        return jnp.moveaxis(lax.optimization_barrier(y), 0, -1)

    if not is_half(x.dtype):
        return dot(x)
    return by_rows(dot, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def _is_thin_on_cpu(x: Float[Array, "... K"]) -> bool:
    """16-bit tokens always go a few at a time."""
    return device_profile().is_cpu and (is_half(x.dtype) or math.prod(x.shape[:-1]) <= _FEW_TOKENS)
