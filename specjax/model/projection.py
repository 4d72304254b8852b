"""A matrix product with the small steps that surround it in a transformer, so that a kernel can do them as one."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.paged_attention.backend import Backend


def rms_norm(x: Float[Array, "... H"], scale: Float[Array, " H"], eps: float) -> Float[Array, "... H"]:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) * scale).astype(x.dtype)


def project(
    x: Float[Array, "... K"],
    weight: Float[Array, "N K"],
    backend: Backend,
    *,
    norm: tuple[Float[Array, " K"], float] | None = None,
    bias: Float[Array, " N"] | None = None,
    gated: bool = False,
    residual: Float[Array, "... M"] | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "... M"]:
    """Norm, multiply, add the bias, gate, add the residual. Gating is `silu(first half) * second half`."""
    if norm is not None:
        x = rms_norm(x, *norm)
    # A GPU would otherwise round float32 operands to TF32, and ids would depend on the shape of the batch.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    y = jnp.einsum("...k,nk->...n", x, weight, precision=precision, preferred_element_type=dtype or x.dtype)
    if bias is not None:
        y = y + bias
    if gated:
        gate, up = jnp.split(y, 2, axis=-1)
        y = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(y.dtype)
    return y if residual is None else residual + y
