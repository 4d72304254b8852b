"""The RMS norm and the SiLU gate that follow the recurrence."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.choice import Backend, Choice, choose_kernel, dtype_objection
from specjax.kernels.invariant import settled, stored
from specjax.kernels.recurrent.tokens import GatedNorm
from specjax.kernels.recurrent.xla import unit_rms


def gated_norm(
    x: Float[Array, "B Q groups size"], norm: GatedNorm, backend: Backend
) -> Float[Array, "B Q groups size"]:
    """Each group of the float32 `x` is normed by itself. The result has the gate's dtype."""
    *_, groups, size = x.shape
    dtype = norm.gate.whole.dtype
    if choose_gated_norm(backend, dtype, size).backend == "mosaic":
        from specjax.kernels.recurrent.sm90 import norm as sm90_norm  # Pallas takes a second to import

        return sm90_norm.gated_norm(x, norm)
    factors = settled(jax.nn.silu(norm.gate.first(groups * size).astype(jnp.float32))).reshape(x.shape)
    scale = norm.weight.astype(jnp.float32).reshape(-1, size)
    if norm.gate_first:
        return stored((unit_rms(settled(x * factors), norm.eps) * scale).astype(dtype))
    return stored((settled(unit_rms(x, norm.eps) * scale) * factors).astype(dtype))


def choose_gated_norm(backend: Backend, dtype: DTypeLike, size: int) -> Choice:
    objection = f"it needs groups of a multiple of 32 elements, not {size}" if size % 32 else None
    return choose_kernel(backend, dtype_objection(dtype) or objection)
