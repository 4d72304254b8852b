"""Norms and activations as kernels of their own, where a block takes one token. They need nothing that Hopper lacks.

A chain takes LayerNorm and the activations by the same functions, and must get the same bits. So no product in those
may depend on whether the compiler joins it with a sum.
"""

import math
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.activations import PlainActivation, activate
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.sm90.formula import norm_factor
from specjax.kernels.norm import CenteredNorm, Norm
from specjax.kernels.sm90 import LANE_PARAMS, Ref, store_anyhow

_PARAMS = LANE_PARAMS.replace(unsafe_no_auto_barriers=True)  # nothing is read back
_THREADS = 128
_LONGEST_VECTOR = 8  # of 16-bit entries, in one load
_MOST_ACTIVATED = 512  # by one block
_IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((64,), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)


@lowered_once()
def normalize(x: Float[Array, "T K"], norm: Norm | CenteredNorm) -> Float[Array, "T K"]:
    """K is a multiple of 64."""
    is_rms = isinstance(norm, Norm)

    def kernel(x: Ref, norm: Any, out: Ref) -> None:
        token = lax.axis_index("token")
        formula: Any = _rms_norm_of if is_rms else layer_norm_of
        store_anyhow(out.at[token], formula(x.at[token], jax.tree.map(load_token, norm)))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x),),
        grid_names=("token",),
        kernel_name="rms_norm" if is_rms else "layer_norm",
        compiler_params=_PARAMS,
    )(x, norm)


@lowered_once("name")
def activation(x: Float[Array, "T K"], *, name: PlainActivation) -> Float[Array, "T K"]:
    """K is a multiple of 64."""
    width = math.gcd(x.shape[1], _MOST_ACTIVATED)

    def kernel(x: Ref, out: Ref) -> None:
        own = lax.axis_index("token"), pl.ds(lax.axis_index("part") * width, width)
        store_anyhow(out.at[own], activation_of(load_token(x.at[own]), name))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(x.shape[1] // width, len(x)),
        grid_names=("part", "token"),
        kernel_name=name,
        compiler_params=_PARAMS,
    )(x)


def load_token(vector: Ref) -> Float[Array, " K"]:
    [width] = vector.shape
    if width % _THREADS:  # it does not divide among four warps
        return plgpu.load(vector, layout=_IN_EACH_WARP, optimized=False)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // _THREADS, _LONGEST_VECTOR))
    return plgpu.load(vector, layout=layout, optimized=False)


def layer_norm_of(token: Ref, norm: CenteredNorm) -> Float[Array, " K"]:
    """Squares of 16-bit numbers are exact, and those of their distances from the mean would not be."""
    whole = plgpu.load(token, layout=_IN_EACH_WARP, optimized=False).astype(jnp.float32)  # so no warp waits for another
    wide, weight, bias = (each.astype(jnp.float32) for each in (load_token(token), norm.weight, norm.bias))
    mean, mean_square = (_alone(terms.sum() / len(whole)) for terms in (whole, jnp.square(whole)))
    variance = jnp.maximum(mean_square - _alone(mean * mean), 0)
    unit = (wide - mean) * lax.rsqrt(variance + norm.eps)
    return (_alone(unit * weight) + bias).astype(token.dtype)


def activation_of(x: Float[Array, "..."], name: PlainActivation) -> Float[Array, "..."]:
    return activate(name, x.astype(jnp.float32)).astype(x.dtype)


def _rms_norm_of(token: Ref, norm: Norm) -> Float[Array, " K"]:
    wide = load_token(token).astype(jnp.float32)
    unit = wide * norm_factor(jnp.square(wide).sum(), len(wide), norm.eps)
    return norm.scaled(unit, norm.weight.astype(jnp.float32)).astype(token.dtype)


def _alone(product: Float[Array, "..."]) -> Float[Array, "..."]:
    """The same, but no sum can take it in."""
    return jnp.maximum(product, jnp.finfo(product.dtype).min)
