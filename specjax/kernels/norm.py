"""The RMS norm, as data that a matmul kernel can take in."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.pytree import Struct, static


class Norm(Struct):
    weight: Float[Array, " H"]
    eps: float = static()
    zero_centered: bool = static(default=False)  # the scale is one plus the weight, which 16 bits could not hold

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return self.scaled(normed, self.weight).astype(x.dtype)

    def scaled(self, x: Float[Array, "... H"], weight: Float[Array, "... H"]) -> Float[Array, "... H"]:
        """A kernel passes the part of the weight that it has loaded."""
        return x * weight + x if self.zero_centered else x * weight
