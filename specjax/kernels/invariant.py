"""Steps in XLA whose bits depend neither on the shape of the batch nor on the program around them.

Left alone, XLA orders a sum by the array's shape, skips a rounding where it fuses two steps, and may join a product
and a sum into one instruction. Each function here closes one of those doors. float32 models take the plain forms.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.device import device_profile

_SUM_BITS = 20  # `exact_sum` is right to this many bits after the point
_LEAST_ROWS = 16  # XLA takes a dot of fewer for a reduction


def is_half(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).itemsize == 2


def stored(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Really rounded to its 16 bits, whatever reads it next."""
    return lax.optimization_barrier(x) if is_half(x.dtype) else x


def settled(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """A float32 product that no later sum can take in. This costs its last bit."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=22)


def sum_in_order(terms: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Of a few float32 terms, from the first to the last."""
    return functools.reduce(jnp.add, jnp.unstack(settled(terms), axis=axis))


def exact_sum(x: Float[Array, "... N"]) -> Float[Array, "..."]:
    """Of float32 numbers from 0 to 1. They are cut into integers, which add up alike in any order."""
    carries = math.ceil(math.log2(x.shape[-1]))
    bits = 31 - carries
    limbs = []
    for _ in range(math.ceil((_SUM_BITS + carries) / bits)):
        x = x * 2.0**bits
        whole = jnp.floor(x)
        limbs.append(whole.astype(jnp.uint32))
        x = x - whole
    sums = lax.reduce(limbs, [jnp.uint32(0)] * len(limbs), functools.partial(jax.tree.map, jnp.add), [x.ndim - 1])
    parts = [part.astype(jnp.float32) * 2.0 ** (-bits * place) for place, part in enumerate(sums, 1)]
    return functools.reduce(jnp.add, reversed(parts))


@jax.custom_jvp
def mean(x: Float[Array, "... N"]) -> Float[Array, "... 1"]:
    largest = jnp.abs(x).max(axis=-1, keepdims=True)
    unit = x / jnp.where(largest > 0, largest, 1)
    total = exact_sum(jnp.maximum(unit, 0)) - exact_sum(jnp.maximum(-unit, 0))
    return settled(total[..., None] / x.shape[-1] * largest)


mean.defjvps(lambda change, _, x: jnp.mean(change, axis=-1, keepdims=True))


@jax.custom_jvp
def mean_square(x: Float[Array, "... N"]) -> Float[Array, "... 1"]:
    largest = jnp.abs(x).max(axis=-1, keepdims=True)
    unit = x / jnp.where(largest > 0, largest, 1)
    return settled(exact_sum(unit * unit)[..., None] / x.shape[-1] * largest * largest)


mean_square.defjvps(lambda change, _, x: 2 * jnp.mean(x * change, axis=-1, keepdims=True))


@jax.custom_jvp
def logsumexp(x: Float[Array, "... N"]) -> Float[Array, "... 1"]:
    largest = x.max(axis=-1, keepdims=True)
    return largest + settled(jnp.log(exact_sum(jnp.exp(x - largest))))[..., None]


logsumexp.defjvps(lambda change, total, x: jnp.sum(jnp.exp(x - total) * change, axis=-1, keepdims=True))


def by_rows(
    dot: Callable[[Float[Array, "... M K"]], Float[Array, "... M N"]], x: Float[Array, "... M K"]
) -> Float[Array, "... M N"]:
    """`dot(x)` for 16-bit rows, so that each is summed in the same order however many there are.

    A CPU runs one dot of a fixed shape again and again. On a GPU, `COMPILER_OPTIONS` keep every dot in order.
    """
    rows = x.shape[-2]
    tile = device_profile().dot_rows
    padding = [(0, 0)] * (x.ndim - 2) + [(0, -rows % (tile or _LEAST_ROWS)), (0, 0)]
    x = jnp.pad(x, padding)

    def alone(x: Float[Array, "... M K"]) -> Float[Array, "... M N"]:
        return lax.optimization_barrier(dot(lax.optimization_barrier(x)))

    if tile is None or rows <= tile:
        return alone(x)[..., :rows, :]
    tiles = jnp.moveaxis(x.reshape(*x.shape[:-2], -1, tile, x.shape[-1]), -3, 0)
    y = jnp.moveaxis(lax.map(alone, tiles), 0, -3)
    return y.reshape(*x.shape[:-1], -1)[..., :rows, :]


def batched_dot(spec: str, left: Float[Array, "B H M K"], right: Float[Array, "B H _ _"]) -> Float[Array, "B H M N"]:
    """An einsum into float32. `spec` starts each operand with "...", which stands for B and H."""
    if not is_half(left.dtype):
        return jnp.einsum(spec, left, right, precision=lax.Precision.HIGHEST)

    def dot(operands: tuple[Array, Array]) -> Array:
        other = lax.optimization_barrier(operands[1])
        return by_rows(lambda rows: jnp.einsum(spec, rows, other, preferred_element_type=jnp.float32), operands[0])

    return dot((left, right)) if device_profile().dot_rows is None else lax.map(dot, (left, right))
