"""Rounding one matrix to a scheme's codes. No scheme needs calibration data, and each treats every row by itself."""

import functools
import math
from typing import get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.errors import ConfigError
from specjax.kernels.matmul.quantized import QuantizedMatrix, Scheme, Unpacked

SCHEMES: tuple[Scheme, ...] = get_args(Scheme)

_GROUP = 128
_SMALLEST_GROUP = 8  # below this, a group's scale and zero outweigh what its codes save
_LARGEST_CODE = 15
_CLIPS = (1.0, 0.96, 0.92, 0.88, 0.84)  # the shares of a group's range that its codes may cover


def scheme_named(name: object) -> Scheme:
    for scheme in SCHEMES:
        if name == scheme:
            return scheme
    raise ConfigError(f"quantization must be int8, fp8 or int4, not {name!r}")


def group_count(inputs: int, scheme: Scheme) -> int:
    """How many scales a row of this width gets."""
    if scheme != "int4":
        return 1
    if inputs % _SMALLEST_GROUP:
        raise ConfigError(f"int4 needs widths that are multiples of {_SMALLEST_GROUP}, not {inputs}; use int8")
    return inputs // math.gcd(inputs, _GROUP)


@functools.partial(jax.jit, static_argnames="scheme")
def pack(matrix: Float[Array, "N K"] | QuantizedMatrix, scheme: Scheme) -> QuantizedMatrix:
    return QuantizedMatrix.of(
        *round_matrix(matrix.dense(jnp.float32) if isinstance(matrix, QuantizedMatrix) else matrix, scheme)
    )


@functools.partial(jax.jit, static_argnames="scheme")
def round_matrix(matrix: Float[Array, "N K"], scheme: Scheme) -> Unpacked:
    if scheme == "int4":
        return _round_groups(matrix.reshape(len(matrix), group_count(matrix.shape[1], scheme), -1))
    wide = matrix.astype(jnp.float32)
    largest = 127 if scheme == "int8" else float(jnp.finfo(jnp.float8_e4m3fn).max)
    scales = _nonzero(jnp.abs(wide).max(axis=1, keepdims=True) / largest)
    codes = jnp.clip(wide / scales, -largest, largest)
    return jnp.round(codes).astype(jnp.int8) if scheme == "int8" else codes.astype(jnp.float8_e4m3fn), scales, None


def _round_groups(groups: Float[Array, "N G size"]) -> Unpacked:
    """Each group keeps the clipping that leaves it the least squared error."""
    low = groups.min(axis=-1, keepdims=True, initial=0).astype(jnp.float32)
    high = groups.max(axis=-1, keepdims=True, initial=0).astype(jnp.float32)
    # Zeros are whole numbers, as in AWQ and GPTQ, so a weight of zero stays zero.
    zeros = jnp.round(-low / _nonzero(high - low) * _LARGEST_CODE)

    def rounded(clip: Array) -> tuple[Array, Array]:
        scales = _nonzero(clip * (high - low) / _LARGEST_CODE)
        return jnp.clip(jnp.round(groups / scales) + zeros, 0, _LARGEST_CODE), scales

    def error(clip: Array) -> Array:
        codes, scales = rounded(clip)
        return jnp.square((codes - zeros) * scales - groups).sum(axis=-1, keepdims=True)

    clips = jnp.array(_CLIPS)
    codes, scales = rounded(clips[lax.map(error, clips).argmin(axis=0)])
    return codes.astype(jnp.uint8).reshape(len(groups), -1), scales[..., 0], zeros[..., 0]


def _nonzero(scales: Array) -> Array:
    return jnp.where(scales == 0, 1, scales)
