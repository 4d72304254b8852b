"""A matmul with the small steps that surround it in a transformer, so that a kernel can do them as one."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.activations import Activation, activate
from specjax.kernels.choice import Backend, Choice, choose_kernel, dtype_objection
from specjax.kernels.device import device_profile
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.norm import Norm

type Weight = Float[Array, "N K"] | QuantizedMatrix

FEW_TOKENS = 64  # up to here, a matmul is bound by reading its weight
_MOST_NORMED = 16  # tokens that each block of the quantized kernel can afford to norm for itself
_MOST_GROUPS = 512  # scales behind one output that the quantized kernel has room for
_MOST_SUMMED = 2  # tokens for which a GPU does better to sum products than to unpack a matrix for its tensor cores
_CPU_BAND = 128  # rows that are still in a CPU's cache when they have been unpacked


def matmul(
    x: Float[Array, "... K"],
    weight: Weight,
    backend: Backend,
    *,
    norm: Norm | None = None,
    bias: Float[Array, "*#tokens N"] | None = None,
    gate: Activation | None = None,
    residual: Float[Array, "... M"] | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "... M"]:
    """Norm, multiply, add the bias, gate, add the residual. Gating is `gate(first half) * second half`."""
    dtype = jnp.dtype(dtype or x.dtype)
    choice = choose_matmul(backend, math.prod(x.shape[:-1]), x.dtype, weight, gated=gate is not None, result=dtype)
    if choice.backend == "xla":
        x = x if norm is None else norm(x)
        y = (
            _multiply_quantized(x, weight, dtype)
            if isinstance(weight, QuantizedMatrix)
            else _multiply(x, weight, dtype)
        )
    elif bias is None or bias.ndim == 1:
        return _matmul_in_kernel(x, weight, norm, bias, gate, residual, dtype)
    else:  # the kernels have room for only one bias
        y = _matmul_in_kernel(x, weight, norm, None, None, None, dtype)
    if bias is not None:
        y = y + bias
    if gate is not None:
        first, second = jnp.split(y, 2, axis=-1)
        y = (activate(gate, first.astype(jnp.float32)) * second).astype(y.dtype)
    return y if residual is None else residual + y


def choose_matmul(
    backend: Backend, tokens: int, dtype: DTypeLike, weight: Weight, *, gated: bool, result: DTypeLike
) -> Choice:
    """`dtype` is that of the tokens. The weight may be abstract."""
    return choose_kernel(backend, dtype_objection(dtype) or _objection(tokens, dtype, weight, 1 + gated, result))


def _objection(tokens: int, dtype: DTypeLike, weight: Weight, halves: int, result: DTypeLike) -> str | None:
    rows, inputs = weight.shape
    outputs = rows // halves
    if not 0 < tokens <= FEW_TOKENS:
        return f"it takes up to {FEW_TOKENS} tokens, not {tokens}"
    if inputs % 64:
        return f"it needs a multiple of 64 inputs, not {inputs}"
    if not isinstance(weight, QuantizedMatrix):
        if weight.dtype != dtype or result != dtype:
            return f"it needs weights and results in {jnp.dtype(dtype)}"
        return f"it needs a multiple of 64 outputs, not {outputs}" if outputs % 64 else None
    groups = weight.scales.shape[0]
    if outputs % 16 or outputs < 64:
        return f"it needs a multiple of 16 outputs, from 64 on, not {outputs}"
    if inputs // groups not in (32, 64, 128, inputs):
        return f"it needs a scale for each row, or for each 32, 64 or 128 inputs, not {inputs // groups}"
    if halves * groups > _MOST_GROUPS:
        return f"it has room for {_MOST_GROUPS} scales behind an output, not {halves * groups}"
    return None


def _multiply(x: Float[Array, "... K"], weight: Float[Array, "N K"], dtype: DTypeLike) -> Float[Array, "... N"]:
    # A GPU would otherwise round float32 operands to TF32, and ids would depend on the shape of the batch.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    if _is_few_on_cpu(x):
        # XLA's CPU product repacks its right operand, which for a few tokens costs more than the arithmetic. The
        # barrier keeps it from swapping the operands back.
        y = jnp.tensordot(weight, x, (1, -1), precision=precision, preferred_element_type=dtype)
        return jnp.moveaxis(lax.optimization_barrier(y), 0, -1)
    return jnp.tensordot(x, weight, (-1, 1), precision=precision, preferred_element_type=dtype)


def _multiply_quantized(x: Float[Array, "... K"], weight: QuantizedMatrix, dtype: DTypeLike) -> Float[Array, "... N"]:
    # Unless the weight seems to depend on the tokens, XLA unpacks every layer before the decode loop starts.
    x, weight = lax.optimization_barrier((x, weight))
    if not device_profile().is_cpu and math.prod(x.shape[:-1]) <= _MOST_SUMMED and (runs := weight.runs(x)):
        products = sum(inputs[..., None, :].astype(jnp.float32) * entries for inputs, entries in runs)
        return jnp.sum(products, axis=-1).astype(dtype)
    rows = weight.shape[0]
    if not _is_few_on_cpu(x) or rows % _CPU_BAND or rows <= 4 * _CPU_BAND:
        return _multiply(x, weight.dense(x.dtype), dtype)
    starts = jnp.arange(0, rows, _CPU_BAND)
    bands = lax.map(lambda start: _multiply(x, weight.band(start, _CPU_BAND).dense(x.dtype), dtype), starts)
    return jnp.moveaxis(bands, 0, -2).reshape(*x.shape[:-1], rows)


def _is_few_on_cpu(x: Float[Array, "... K"]) -> bool:
    return device_profile().is_cpu and math.prod(x.shape[:-1]) <= FEW_TOKENS


def _matmul_in_kernel(
    x: Float[Array, "... K"],
    weight: Weight,
    norm: Norm | None,
    bias: Float[Array, " N"] | None,
    gate: Activation | None,
    residual: Float[Array, "... M"] | None,
    dtype: jnp.dtype,
) -> Float[Array, "... M"]:
    from specjax.kernels.matmul import sm90_dense as sm90_dense  # Pallas takes a second to import
    from specjax.kernels.matmul import sm90_quantized

    # The kernels divide by the norm last, and float16 lacks the range for what comes before.
    too_many = isinstance(weight, QuantizedMatrix) and math.prod(x.shape[:-1]) > _MOST_NORMED
    if norm is not None and (x.dtype == jnp.float16 or too_many):
        x = norm(x)
        norm = None
    flat, added = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, residual))
    if isinstance(weight, QuantizedMatrix):
        y = sm90_quantized.matmul(flat, weight, norm, bias, added, gate=gate, dtype=dtype)
    else:
        y = sm90_dense.matmul(flat, weight, norm, bias, added, gate=gate)
    return y.reshape(*x.shape[:-1], -1)
