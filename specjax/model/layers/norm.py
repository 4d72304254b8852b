"""The RMS norm."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.norm import Norm


class RMSNorm(nnx.Module):
    """A `zero_centered` one scales by one plus its weight."""

    def __init__(self, width: int, eps: float, dtype: DTypeLike, *, zero_centered: bool = False) -> None:
        self.weight = nnx.Param(jnp.full(width, 0 if zero_centered else 1, dtype))
        self.eps = eps
        self.zero_centered = zero_centered

    @property
    def scale(self) -> Float[Array, " H"]:
        return self.weight[...].astype(jnp.float32) + self.zero_centered

    def for_kernel(self) -> Norm:
        return Norm(self.weight[...], self.eps, self.zero_centered)

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        return self.for_kernel()(x)
