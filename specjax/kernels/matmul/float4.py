"""The number formats of MXFP4 and NVFP4, held in bytes and converted by arithmetic that every device has.

E2M1 has a sign bit over three bits that count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6. E8M0 is a float32's exponent.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt8

LARGEST_E2M1 = 6.0
E8M0_NAN = 255

_SIGN = 8
_FRACTION_BITS = 23  # of a float32
_EXPONENT_OF_HALF = 126


def e2m1_values(codes: UInt8[Array, "..."]) -> Float[Array, "..."]:
    wide = codes.astype(jnp.uint32)
    size = wide & (_SIGN - 1)
    half = _EXPONENT_OF_HALF << _FRACTION_BITS
    bits = jnp.where(size < 2, size * half, half + (size << (_FRACTION_BITS - 1)))
    return lax.bitcast_convert_type(bits | (wide & _SIGN) << 28, jnp.float32)


def e2m1_codes(values: Float[Array, "..."]) -> UInt8[Array, "..."]:
    """The nearest, and the even one of two that are as near."""
    size = jnp.minimum(jnp.abs(values), LARGEST_E2M1)
    # Codes lie a half apart up to 2, one apart up to 4, and then two apart.
    steps = jnp.where(size < 2, 2 * size, jnp.where(size < 4, size + 2, size / 2 + 4))
    return (jnp.round(steps) + _SIGN * (values < 0)).astype(jnp.uint8)


def e8m0_values(codes: UInt8[Array, "..."]) -> Float[Array, "..."]:
    """Code 0 stands for 2 ** -127 and gives zero, as XLA would make of so small a float32."""
    return lax.bitcast_convert_type(codes.astype(jnp.uint32) << _FRACTION_BITS, jnp.float32)


def e8m0_codes(values: Float[Array, "..."]) -> UInt8[Array, "..."]:
    """Of the largest power of two that is no more than each positive float32."""
    return (lax.bitcast_convert_type(values, jnp.uint32) >> _FRACTION_BITS).astype(jnp.uint8)
