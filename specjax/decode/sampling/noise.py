"""Gumbel noise that is a pure function of seed, sample, position and token id.

The target and its drafter can each compute it, in any batch and in any order. That is why a seed gives the same text
with any drafter or none. Changing this function changes the text of every seed.
"""

import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, UInt32


def random_bits(
    seed: UInt32[Array, "B 2"], sample: Int[Array, " B"], positions: Int[Array, "B N"], token_ids: Int[Array, " V"]
) -> UInt32[Array, "B N V"]:
    key = _threefry(seed[:, :1], seed[:, 1:], sample[:, None], positions)
    return _threefry(key[0][..., None], key[1][..., None], token_ids, jnp.uint32(0))[0]


def uniform(bits: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """Strictly between 0 and 1."""
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def gumbel(bits: UInt32[Array, "..."]) -> Float[Array, "..."]:
    # Large values come from uniforms near 0, where float32 is dense, so that rare tokens keep their true odds.
    return -jnp.log(-jnp.log1p(-uniform(bits)))


def _threefry(*words: Array) -> tuple[UInt32[Array, "..."], UInt32[Array, "..."]]:
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*(word.astype(jnp.uint32) for word in words)))
