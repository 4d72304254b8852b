"""Matmuls on a CPU. They read weights as they are stored, in every dtype and scheme."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.activations import Activation
from specjax.kernels.invariant import is_half
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.native.library import kernel, norm_attributes, or_empty
from specjax.kernels.norm import Norm

# In the order of the enums in src/.
SCHEMES = ("dense", "int8", "int8-asym", "fp8", "int4", "int4-f32", "mxfp4", "nvfp4")
GATES = (None, "silu", "gelu_tanh")

BLOCK = 32  # inputs that share a scale, where tokens are rounded to 8 bits


def matmul(
    x: Float[Array, "... K"],
    weight: Weight,
    norm: Norm | None,
    bias: Float[Array, "*#tokens N"] | None,
    gate: Activation | None,
    residual: Float[Array, "... M"] | None,
    dtype: DTypeLike,
) -> Float[Array, "... M"]:
    *leading, inputs = x.shape
    rows = weight.shape[0]
    tokens = math.prod(leading)
    shape = (*leading, rows if gate is None else rows // 2)
    if bias is not None:
        bias = jnp.broadcast_to(bias, rows if bias.ndim == 1 else (*leading, rows))
        bias = bias if bias.ndim == 1 else bias.reshape(tokens, rows)
    operands, attributes = _operands(x.reshape(tokens, inputs), weight)
    return kernel("specjax_matmul", jax.ShapeDtypeStruct(shape, dtype))(
        *operands,
        or_empty(None if norm is None else jnp.broadcast_to(norm.weight, inputs)),
        or_empty(bias),
        or_empty(None if residual is None else jnp.broadcast_to(residual, shape)),
        gate=np.int32(GATES.index(gate)),
        **norm_attributes(norm),
        **attributes,
    )


def grouped_matmul(
    x: Float[Array, "tiles M K"],
    weight: Weight,
    outputs: int,
    experts: Int[Array, " tiles"],
    filled: Int[Array, " tiles"],
) -> Float[Array, "tiles M N"]:
    """The first `filled` rows of each tile meet its expert's `outputs` rows. The others give zeros."""
    operands, attributes = _operands(x, weight)
    call = kernel("specjax_grouped_matmul", jax.ShapeDtypeStruct((*x.shape[:2], outputs), x.dtype))
    return call(*operands, experts.astype(jnp.int32), filled.astype(jnp.int32), **attributes)


def takes_integers(dtype: DTypeLike, weight: Weight) -> bool:
    """Whether tokens of this dtype are rounded to 8 bits for it."""
    if not is_half(dtype) or not isinstance(weight, QuantizedMatrix) or weight.kind not in ("int8", "int4"):
        return False
    return weight.shape[1] // weight.scales.shape[0] % BLOCK == 0


def _operands(x: Float[Array, "... K"], weight: Weight) -> tuple[list[Array], dict[str, Any]]:
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"Tokens of {x.shape[-1]} inputs cannot meet a weight of shape {weight.shape}")
    scheme = weight.kind if isinstance(weight, QuantizedMatrix) else "dense"
    if isinstance(weight, QuantizedMatrix):
        fields = [weight.codes, weight.scales, weight.zeros, weight.global_scales]
    else:
        fields = [weight, None, None, None]
    attributes = {"scheme": np.int32(SCHEMES.index(scheme)), "in_integers": takes_integers(x.dtype, weight)}
    return [x, *map(or_empty, fields)], attributes
