"""Arithmetic on vectors that are spread over a warpgroup, for the kernels before and after the recurrence."""

import math
from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specjax.kernels.sm90 import COMPILER_PARAMS, Ref

PARAMS = COMPILER_PARAMS.replace(reduction_scratch_bytes=512)  # a line's sum crosses warps

_WARPS, _LANES = 4, 32


def line(size: int) -> Any:
    """The layout of a vector of any even size. If it does not divide among all threads, some repeat others' work."""
    if size % (_WARPS * _LANES) == 0:
        tiling = plgpu.Tiling(((_WARPS * _LANES,), (_LANES,), (1,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    width = math.gcd(size, _LANES)
    lanes = (-2,) if width == _LANES else (plgpu.Replicated(_LANES // width), -2)
    tiling = plgpu.Tiling(((width,), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(_WARPS),), lane_dims=lanes, vector_dim=-1)


def load_line(ref: Ref) -> Float[Array, " n"]:
    return plgpu.load(ref, layout=line(ref.shape[0]), optimized=False)


def load_wide(ref: Ref) -> Float[Array, " n"]:
    return load_line(ref).astype(jnp.float32)


def either(condition: Bool[Array, ""], x: Float[Array, "..."], other: Array | float) -> Float[Array, "..."]:
    """`jnp.where`, which in a kernel does not broadcast its condition."""
    return jnp.where(jnp.broadcast_to(condition, x.shape), x, other)


def settled(x: Float[Array, " n"]) -> Float[Array, " n"]:
    """A product that no later sum can take in, whatever the compiler makes of the code around it. It loses a bit."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -2, jnp.float32)


def dot(x: Float[Array, " n"], y: Float[Array, " n"]) -> Float[Array, ""]:
    return settled(x * y).sum()


def exp(x: Float[Array, " n"]) -> Float[Array, " n"]:
    return jnp.exp2(x * math.log2(math.e))


def silu(x: Float[Array, " n"]) -> Float[Array, " n"]:
    return x / (1 + exp(-x))


def inverse_root(x: Float[Array, ""], like: Float[Array, " n"], scale: float, eps: float) -> Float[Array, " n"]:
    """`1 / sqrt(x * scale + eps)`, for each entry of a line."""
    spread = plgpu.layout_cast(jnp.full(like.shape, x), line(len(like)))
    return lax.rsqrt(settled(spread * scale) + eps)
