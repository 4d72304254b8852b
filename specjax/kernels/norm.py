"""The RMS norm and LayerNorm, as data that a kernel can take in."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.invariant import is_half, mean, mean_square, settled, stored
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


class CenteredNorm(Struct):
    """LayerNorm."""

    weight: Float[Array, " H"]
    bias: Float[Array, " H"]
    eps: float = static()

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        wide = stored(x).astype(jnp.float32)
        if not is_half(x.dtype):
            centred = wide - wide.mean(axis=-1, keepdims=True)
            unit = centred * lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
            return unit * self.weight + self.bias
        centred = wide - mean(wide)
        unit = settled(centred * lax.rsqrt(mean_square(centred) + self.eps))
        return stored((settled(unit * self.weight) + self.bias).astype(x.dtype))
