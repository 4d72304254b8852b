"""The RMS norm and LayerNorm."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.alone import normalize
from specjax.kernels.choice import Backend
from specjax.kernels.norm import CenteredNorm, Norm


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


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.ones(width, dtype))
        self.bias = nnx.Param(jnp.zeros(width, dtype))
        self.eps = eps

    def for_kernel(self) -> CenteredNorm:
        return CenteredNorm(self.weight[...], self.bias[...], self.eps)

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        return self.for_kernel()(x)


def normalized(norm: Callable[[Array], Array], x: Float[Array, "... H"], backend: Backend) -> Float[Array, "... H"]:
    """By the back end's kernel, unless the norm is a family's own."""
    if type(norm) is RMSNorm or type(norm) is LayerNorm:
        return normalize(x, norm.for_kernel(), backend)
    return norm(x)
