"""Picking the largest entries of a row without sorting it. A sort of 128K logits costs a GPU a millisecond."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

_BLOCK = 32
SHORT = 1024  # up to here, comparing every pair of entries is one small kernel
_GROUPS = 512
_FARTHEST = 60.0  # a gap between logits counts for no more, so that a sum of odds stays finite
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
    if width <= max(SHORT, 2 * k * _BLOCK):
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


def likeliest(x: Float[Array, "... V"], k: int) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
    """The log-probabilities of about the k best of these finite logits, best first, and their indices. For drafts."""

    def exactly(x: Float[Array, "... V"]) -> tuple[Array, Array]:
        best, index = top_k(x, k)
        return best - jax.nn.logsumexp(x, axis=-1, keepdims=True), index

    if x.shape[-1] <= SHORT:
        return exactly(x)
    return lax.platform_dependent(x, cpu=exactly, default=functools.partial(likeliest_of_groups, k=k))


def likeliest_of_groups(x: Float[Array, "... V"], k: int) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
    """In three kernels, where the exact answer takes ten. Only the best entry of each group takes part.

    So the first is exact, and the n-th is missed in n - 1 of 512 rows. A group's entries lie far apart, since common
    tokens have neighbouring ids.
    """
    best, index = best_of_groups(x)
    group = jnp.arange(_GROUPS)

    # One pass over all pairs gives each finalist its rank, and the odds of them all against its own.
    mine, other = best[..., :, None], best[..., None, :]
    ahead = (other > mine) | ((other == mine) & (group < group[:, None]))
    rank, against = _sums(ahead.astype(jnp.int32), jnp.exp(jnp.minimum(other - mine, _FARTHEST)))

    placed = rank[..., None, :] == jnp.arange(k)[:, None]
    against, index = _sums(*(jnp.where(placed, part[..., None, :], 0) for part in (against, index)))
    return -jnp.log(against), index


def best_of_groups(x: Float[Array, "... V"]) -> tuple[Float[Array, "... 512"], Int[Array, "... 512"]]:
    """Each group's best entry, and its index."""
    *batch, width = x.shape
    x = jnp.pad(x, [(0, 0)] * len(batch) + [(0, -width % _GROUPS)], constant_values=-jnp.inf)
    x = x.reshape(*batch, -1, _GROUPS)
    return x.max(axis=-2), x.argmax(axis=-2) * _GROUPS + jnp.arange(_GROUPS)


def _sums(*terms: Array) -> list[Array]:
    """Over the last axis, in one pass."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, functools.partial(jax.tree.map, jnp.add), [terms[0].ndim - 1])


def floor_for(x: Float[Array, "... V"], weights: Int[Array, "... V"], budget: Int[Array, "..."]) -> Array:
    """The highest floor at which the entries of `x` on or above it weigh at least `budget`; NaN if there is none."""
    # A CPU pays for each comparison, and a GPU for each pass.
    return lax.platform_dependent(
        x,
        weights,
        budget,
        cpu=functools.partial(search_floor, bits=2, unroll=False),
        default=functools.partial(search_floor, bits=4, unroll=True),
    )


def search_floor(
    x: Float[Array, "... V"], weights: Int[Array, "... V"], budget: Int[Array, "..."], *, bits: int, unroll: bool
) -> Float[Array, "..."]:
    """Find it exactly, `bits` bits in each pass over `x`, on integers that sort as the floats do."""
    keys = _ordered(x)

    def refine(done: Int[Array, ""], floor: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
        step = jnp.uint32(1) << jnp.uint32(32 - bits * (done + 1))
        above = [jnp.where(keys >= (floor + digit * step)[..., None], weights, 0) for digit in range(1, 2**bits)]
        sums = _sums(*above)
        return floor + step * sum((weight >= budget).astype(jnp.uint32) for weight in sums)

    floor = lax.fori_loop(0, 32 // bits, refine, jnp.zeros(x.shape[:-1], jnp.uint32), unroll=unroll)
    return lax.bitcast_convert_type(jnp.where(floor >> 31, floor ^ jnp.uint32(_SIGN), ~floor), jnp.float32)


def _ordered(x: Float[Array, "..."]) -> UInt32[Array, "..."]:
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | jnp.uint32(_SIGN))
