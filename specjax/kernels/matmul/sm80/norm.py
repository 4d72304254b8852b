"""The RMS norm before a matmul, as one kernel where XLA takes several. A block takes one token."""

import math
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.sm90.formula import norm_factor
from specjax.kernels.norm import Norm
from specjax.kernels.sm80.launch import COMPILER_PARAMS
from specjax.kernels.sm90 import Ref, store_anyhow

_THREADS = 128
_LONGEST_VECTOR = 8  # of 16-bit entries, in one load


@lowered_once()
def normalize(x: Float[Array, "T K"], norm: Norm) -> Float[Array, "T K"]:
    """K is a multiple of 64."""
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x),),
        grid_names=("token",),
        kernel_name="rms_norm",
        compiler_params=COMPILER_PARAMS.replace(reduction_scratch_bytes=128),
    )(x, norm)


def _kernel(x: Ref, norm: Any, out: Ref) -> None:
    token = lax.axis_index("token")
    inputs = x.shape[1]
    layout = _layout(inputs)
    values = plgpu.load(x.at[token], layout=layout, optimized=False).astype(jnp.float32)
    weights = plgpu.load(norm.weight, layout=layout, optimized=False).astype(jnp.float32)
    factor = norm_factor(jnp.square(values).sum(), inputs, norm.eps)
    store_anyhow(out.at[token], norm.scaled(values * factor, weights).astype(out.dtype))


def _layout(inputs: int) -> Any:
    if inputs % _THREADS == 0:
        return plgpu.Layout.WG_STRIDED((inputs,), vec_size=math.gcd(inputs // _THREADS, _LONGEST_VECTOR))
    # The row does not divide among four warps, so each takes all of it.
    tiling = plgpu.Tiling(((64,), (2,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1)
