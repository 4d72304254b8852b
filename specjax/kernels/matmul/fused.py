"""A matmul with the small steps that surround it in a transformer, so that a kernel can do them as one."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.activations import Activation
from specjax.kernels.choice import Backend, Choice, choose_kernel, dtype_objection
from specjax.kernels.matmul import xla
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.native import matmul as native
from specjax.kernels.norm import Norm

_KERNEL_SCHEMES = ("int8", "fp8", "int4")
_MOST_GROUPS = 512  # scales behind one output that the quantized kernel has room for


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
    """Norm, multiply, add the bias, gate, add the residual. Gating is `gate(first half) * second half`.

    In 16 bits, a token's result has the same bits however many tokens there are.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    chosen = choose_matmul(backend, x.dtype, weight, gated=gate is not None).backend
    if chosen == "native":
        return native.matmul(x, weight, norm, bias, gate, residual, dtype)
    if chosen == "xla":
        y = xla.multiply(x if norm is None else norm(x), weight, dtype)
        return xla.finish(y, bias, gate, residual)

    if chosen == "mosaic-sm80":
        from specjax.kernels.matmul.sm80.kernel import matmul as kernel  # Pallas takes a second to import
    else:
        from specjax.kernels.matmul.sm90.dispatch import matmul as kernel

    if bias is None or bias.ndim == 1:
        return kernel(x, weight, norm, bias, gate, residual, dtype)
    # The kernels have room for only one bias.
    return xla.finish(kernel(x, weight, norm, None, None, None, dtype), bias, gate, residual)


def side_by_side(
    x: Float[Array, "... K"], weights: Sequence[Weight], backend: Backend, norm: Norm | None
) -> list[Float[Array, "... _"]]:
    """A `matmul` of the same tokens by each weight, with the same bits. For a few tokens it can be one launch."""
    if any(choose_matmul(backend, x.dtype, weight, gated=False).backend != "mosaic" for weight in weights):
        return [matmul(x, weight, backend, norm=norm) for weight in weights]

    from specjax.kernels.matmul.sm90 import dispatch

    return dispatch.side_by_side(x, weights, norm)


def choose_matmul(backend: Backend, dtype: DTypeLike, weight: Weight, *, gated: bool) -> Choice:
    """`dtype` is that of the tokens, whose number plays no part. The weight may be abstract."""
    objection = dtype_objection(dtype) or _objection(dtype, weight, 1 + gated)
    return choose_kernel(backend, objection, has_sm80=True, has_native=True)


def _objection(dtype: DTypeLike, weight: Weight, halves: int) -> str | None:
    rows, inputs = weight.shape
    outputs = rows // halves
    if isinstance(weight, QuantizedMatrix) and weight.kind not in _KERNEL_SCHEMES:
        return f"it reads int8, fp8 and int4, not {weight.kind}"
    if inputs % 64:
        return f"it needs a multiple of 64 inputs, not {inputs}"
    if not isinstance(weight, QuantizedMatrix):
        if weight.dtype != dtype:
            return f"it needs weights in {jnp.dtype(dtype)}"
        return f"it needs a multiple of 64 outputs, not {outputs}" if outputs % 64 else None
    if outputs % 16 or outputs < 64:
        return f"it needs a multiple of 16 outputs, from 64 on, not {outputs}"
    groups = weight.scales.shape[0]
    if inputs // groups not in (32, 64, 128, inputs):
        return f"it needs a scale for each row, or for each 32, 64 or 128 inputs, not {inputs // groups}"
    if halves * groups > _MOST_GROUPS:
        return f"it has room for {_MOST_GROUPS} scales behind an output, not {halves * groups}"
    return None
