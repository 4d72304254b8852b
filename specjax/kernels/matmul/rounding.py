"""Rounding one matrix to a scheme's codes. No scheme needs calibration data, and each treats every row by itself."""

import functools
import math
from typing import get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt8

from specjax.errors import ConfigError
from specjax.kernels.device import device_profile
from specjax.kernels.matmul.float4 import LARGEST_E2M1, e2m1_codes, e8m0_codes, e8m0_values
from specjax.kernels.matmul.quantized import QuantizedMatrix, Scheme, Unpacked

SCHEMES: tuple[Scheme, ...] = get_args(Scheme)
FLOAT4_GROUPS: dict[Scheme, int] = {"mxfp4": 32, "nvfp4": 16}  # the inputs that share a scale

_LARGEST_GROUP = 128
_MOST_GROUPS = 256  # in a row, so that Hopper's kernel can take what another device has rounded
_HEAD_GROUP = 64
_SMALLEST_GROUP = 8  # below this, a group's scale and zero outweigh what its codes save
_LARGEST_CODE = 15
_LARGEST_FP8 = float(jnp.finfo(jnp.float8_e4m3fn).max)
_CLIPS = (1.0, 0.96, 0.92, 0.88, 0.84)  # the shares of a group's range that its codes may cover


def scheme_named(name: object) -> Scheme:
    for scheme in SCHEMES:
        if name == scheme:
            return scheme
    raise ConfigError(f"quantization must be int8, fp8, int4, mxfp4, nvfp4, int4-f32 or int8-asym, not {name!r}")


def group_count(inputs: int, scheme: Scheme, *, by_token: bool = False) -> int:
    """How many scales a row of this width gets. An output head and an embedding table have their rows `by_token`."""
    device = device_profile()
    if by_token and scheme == "int8" and device.groups_the_head and inputs % _HEAD_GROUP == 0:
        return inputs // _HEAD_GROUP
    if scheme in FLOAT4_GROUPS:
        size = FLOAT4_GROUPS[scheme]
        if inputs % size:
            raise ConfigError(f"{scheme} needs widths that are multiples of {size}, not {inputs}; use int8")
        return inputs // size
    if scheme not in ("int4", "int4-f32"):
        return 1
    if inputs % _SMALLEST_GROUP:
        raise ConfigError(f"{scheme} needs widths that are multiples of {_SMALLEST_GROUP}, not {inputs}; use int8")
    size = device.int4_group
    while size < _LARGEST_GROUP and inputs > size * _MOST_GROUPS:
        size *= 2
    return inputs // math.gcd(inputs, size)


@functools.partial(jax.jit, static_argnames=("scheme", "count"))
def pack(matrix: Float[Array, "N K"] | QuantizedMatrix, scheme: Scheme, count: int | None = None) -> QuantizedMatrix:
    dense = matrix.dense(jnp.float32) if isinstance(matrix, QuantizedMatrix) else matrix
    return QuantizedMatrix.of(*round_matrix(dense, scheme, count))


def pack_like(matrix: Float[Array, "N K"], other: QuantizedMatrix) -> QuantizedMatrix:
    """In the other's scheme and groups, which a checkpoint or another kind of device may have chosen."""
    return pack(matrix, other.kind, other.scales.shape[0])


@functools.partial(jax.jit, static_argnames=("scheme", "count"))
def round_matrix(matrix: Float[Array, "N K"], scheme: Scheme, count: int | None = None) -> Unpacked:
    """`count` is that of a row's groups."""
    groups = matrix.reshape(len(matrix), count or group_count(matrix.shape[1], scheme), -1)
    match scheme:
        case "int4":
            return _round_groups(groups)
        case "int4-f32":
            codes, scales, zeros = _round_groups(groups)
            return codes, scales, zeros.astype(jnp.uint8)
        case "mxfp4":
            return _round_mxfp4(groups.astype(jnp.float32))
        case "nvfp4":
            return _round_nvfp4(groups.astype(jnp.float32))
        case "int8-asym":
            return _round_asymmetric(groups.astype(jnp.float32))
    wide = groups.astype(jnp.float32)
    largest = 127 if scheme == "int8" else _LARGEST_FP8
    scales = _nonzero(jnp.abs(wide).max(axis=-1) / largest)
    codes = jnp.clip(wide / scales[..., None], -largest, largest).reshape(matrix.shape)
    return jnp.round(codes).astype(jnp.int8) if scheme == "int8" else codes.astype(jnp.float8_e4m3fn), scales, None


def _round_groups(
    groups: Float[Array, "N G size"],
) -> tuple[UInt8[Array, "N K"], Float[Array, "N G"], Float[Array, "N G"]]:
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


def _round_mxfp4(groups: Float[Array, "N G size"]) -> Unpacked:
    """A group's largest weight is scaled to between 3.5 and 7, which are the values that round to its two top codes."""
    scales = e8m0_codes(jnp.abs(groups).max(axis=-1) / 3.5)
    codes = e2m1_codes(groups / _nonzero(e8m0_values(scales))[..., None])
    return codes.reshape(len(groups), -1), scales, None


def _round_nvfp4(groups: Float[Array, "N G size"]) -> Unpacked:
    """The global scale is a row's own, so that matrices round alike whether they are joined before or after."""
    wanted = jnp.abs(groups).max(axis=-1) / LARGEST_E2M1
    global_scales = _nonzero(wanted.max(axis=1, keepdims=True) / _LARGEST_FP8)
    # Without the barrier, XLA may divide by a scale that it never rounded.
    scales = lax.optimization_barrier(jnp.minimum(wanted / global_scales, _LARGEST_FP8).astype(jnp.float8_e4m3fn))
    codes = e2m1_codes(groups / _nonzero(scales.astype(jnp.float32) * global_scales)[..., None])
    return codes.reshape(len(groups), -1), scales, jnp.broadcast_to(global_scales, scales.shape)


def _round_asymmetric(groups: Float[Array, "N G size"]) -> Unpacked:
    low = groups.min(axis=-1, keepdims=True, initial=0)
    scales = _nonzero((groups.max(axis=-1, keepdims=True, initial=0) - low) / 255)
    zeros = jnp.round(-low / scales) - 128
    codes = jnp.clip(jnp.round(groups / scales) + zeros, -128, 127).astype(jnp.int8)
    return codes.reshape(len(groups), -1), scales[..., 0], zeros[..., 0]


def _nonzero(scales: Array) -> Array:
    return jnp.where(scales == 0, 1, scales)
