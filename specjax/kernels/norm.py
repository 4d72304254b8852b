"""The RMS norm, as data that a matmul kernel can take in."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.invariant import is_half, mean_square, stored
from specjax.pytree import Struct, static


class Norm(Struct):
    weight: Float[Array, " H"]
    eps: float = static()
    zero_centered: bool = static(default=False)  # the scale is one plus the weight, which 16 bits could not hold

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        wide = stored(x).astype(jnp.float32)
        squares = mean_square(wide) if is_half(x.dtype) else jnp.mean(wide * wide, axis=-1, keepdims=True)
        return stored(self.scaled(wide * lax.rsqrt(squares + self.eps), self.weight).astype(x.dtype))

    def scaled(self, x: Float[Array, "... H"], weight: Float[Array, "... H"]) -> Float[Array, "... H"]:
        """A kernel passes the part of the weight that it has loaded."""
        if not self.zero_centered:
            return x * weight
        return (x.astype(jnp.float32) * (weight.astype(jnp.float32) + 1)).astype(x.dtype)
