"""Picking the largest entries of a row without sorting it. A sort of 128K logits costs a GPU a millisecond."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

_BLOCK = 32
_SHORT = 1024  # up to here, comparing every pair of entries is one small kernel
_BITS_PER_PASS = 2
_SIGN = 0x8000_0000


def top_k(x: Float[Array, "... V"], k: int) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
    """The k largest entries, best first, and their indices. `x` must hold no NaN."""
    if k == 1:
        return x.max(axis=-1, keepdims=True), x.argmax(axis=-1, keepdims=True)
    index = lax.platform_dependent(x, cpu=lambda x: lax.top_k(x, k)[1], default=lambda x: staged_top_k(x, k))
    return jnp.take_along_axis(x, index, axis=-1, mode="promise_in_bounds"), index


def staged_top_k(x: Float[Array, "... V"], k: int) -> Int[Array, "... k"]:
    """The k best entries lie in the k blocks with the best maxima. In short rows, ties go to the lower index."""
    *batch, width = x.shape
    if width <= max(_SHORT, 2 * k * _BLOCK):
        index = jnp.arange(width)
        mine, other = x[..., :, None], x[..., None, :]
        rank = jnp.sum((other > mine) | ((other == mine) & (index < index[:, None])), axis=-1)
        return jnp.sum(jnp.where(rank[..., None, :] == jnp.arange(k)[:, None], index, 0), axis=-1)

    blocks = jnp.pad(x, [(0, 0)] * len(batch) + [(0, -width % _BLOCK)], constant_values=-jnp.inf)
    blocks = blocks.reshape(*batch, -1, _BLOCK)
    best = staged_top_k(blocks.max(axis=-1), k)
    finalists = jnp.take_along_axis(blocks, best[..., None], axis=-2, mode="promise_in_bounds")
    winners = staged_top_k(finalists.reshape(*batch, -1), k)
    index = jnp.take_along_axis(best, winners // _BLOCK, axis=-1, mode="promise_in_bounds") * _BLOCK + winners % _BLOCK
    return jnp.minimum(index, width - 1)


def floor_for(x: Float[Array, "... V"], weights: Float[Array, "... V"], budget: Float[Array, "..."]) -> Array:
    """The highest floor at which the entries of `x` on or above it weigh at least `budget`; NaN if there is none.

    It is found exactly, a few bits at a time, on integers that sort as the floats do.
    """
    keys = _ordered(x)[..., None, :]
    digits = jnp.arange(1, 2**_BITS_PER_PASS, dtype=jnp.uint32)

    def refine(floor: UInt32[Array, "..."], shift: UInt32[Array, ""]) -> tuple[UInt32[Array, "..."], None]:
        trials = floor[..., None] | (digits << shift)
        weight = jnp.sum(jnp.where(keys >= trials[..., None], weights[..., None, :], 0), axis=-1)
        return floor | (jnp.sum(weight >= budget[..., None], axis=-1, dtype=jnp.uint32) << shift), None

    shifts = jnp.arange(0, 32, _BITS_PER_PASS, dtype=jnp.uint32)
    floor, _ = lax.scan(refine, jnp.zeros(x.shape[:-1], jnp.uint32), shifts, reverse=True)
    return lax.bitcast_convert_type(jnp.where(floor >> 31, floor ^ jnp.uint32(_SIGN), ~floor), jnp.float32)


def _ordered(x: Float[Array, "..."]) -> UInt32[Array, "..."]:
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | jnp.uint32(_SIGN))
