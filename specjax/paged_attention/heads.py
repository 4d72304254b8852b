"""What a layer hands to its cache. The rotation is left to the cache, so that one kernel can rotate and store."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.invariant import is_half, stored
from specjax.kernels.norm import Norm
from specjax.pytree import Struct, static


class Heads(Struct):
    """The first `2 * half` elements of each query and key rotate. That may be all of them, some, or none."""

    fused: Float[Array, "B Q H+2*Hkv D"]  # queries, keys and values, none of them rotated yet
    cos: Float[Array, "#B #Q 1 half"]
    sin: Float[Array, "#B #Q 1 half"]
    kv_heads: int = static()
    scale: float | None = static(default=None)  # of the attention scores; None is 1 / sqrt(D)
    sink_logits: Float[Array, " H"] | None = None  # a further score in each head's softmax, whose value is zero
    norms: tuple[Norm, Norm] | None = None  # that each query and each key still has to pass, before it rotates
    # Added to a score, by how far back its key is. The last column is for all from there on.
    distance_bias: Float[Array, "H R"] | None = None

    @classmethod
    def of(cls, fused: Array, cos: Array, sin: Array, kv_heads: int, scale: float | None) -> Self:
        """For 16-bit heads the angles keep 13 bits. Products are then exact, so every kernel rotates alike."""
        if is_half(fused.dtype):
            cos, sin = (lax.reduce_precision(x, exponent_bits=8, mantissa_bits=12) for x in (cos, sin))
        return cls(fused, cos, sin, kv_heads, scale)

    def normed(self) -> Self:
        """With the norms done, in XLA."""
        return self if self.norms is None else self.replace(fused=jnp.concatenate(self._parts(), axis=-2), norms=None)

    @property
    def options(self) -> tuple[float | None, Array | None, Array | None]:
        """The last arguments of `attend`."""
        return self.scale, self.sink_logits, self.distance_bias

    def rotated(self) -> tuple[Float[Array, "B Q H D"], Float[Array, "B Q Hkv D"], Float[Array, "B Q Hkv D"]]:
        """Queries, keys and values, as attention reads them."""
        queries, keys, values = self._parts()
        return stored(rotate(queries, self.cos, self.sin)), stored(rotate(keys, self.cos, self.sin)), values

    def _parts(self) -> tuple[Float[Array, "B Q H D"], Float[Array, "B Q Hkv D"], Float[Array, "B Q Hkv D"]]:
        count = self.fused.shape[-2]
        queries, keys, values = jnp.split(self.fused, [count - 2 * self.kv_heads, count - self.kv_heads], axis=-2)
        if self.norms is None:
            return queries, keys, values
        return self.norms[0](queries), self.norms[1](keys), values


def rotate(
    x: Float[Array, "B Q H D"], cos: Float[Array, "#B #Q 1 half"], sin: Float[Array, "#B #Q 1 half"]
) -> Float[Array, "B Q H D"]:
    """Element i pairs with element i + half, as in Hugging Face's Llama. Those from `2 * half` on stay as they are."""
    half = cos.shape[-1]
    a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def score_scale(scale: float | None, head_dim: int) -> float:
    return head_dim**-0.5 if scale is None else scale
