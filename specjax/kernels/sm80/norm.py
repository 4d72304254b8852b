"""A norm as one kernel, where XLA takes several. A block takes one token. It needs nothing that Hopper lacks."""

import functools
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
def normalize(x: Float[Array, "T K"], norm: Norm, bias: Float[Array, " K"] | None = None) -> Float[Array, "T K"]:
    """The RMS norm. With a `bias` it is LayerNorm, which takes the mean away first. K is a multiple of 64."""
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x),),
        grid_names=("token",),
        kernel_name="rms_norm" if bias is None else "layer_norm",
        # Two sums share the scratch, so they need Pallas's own barriers.
        compiler_params=COMPILER_PARAMS.replace(reduction_scratch_bytes=128, unsafe_no_auto_barriers=bias is None),
    )(x, norm, bias)


def _kernel(x: Ref, norm: Any, bias: Ref | None, out: Ref) -> None:
    token = lax.axis_index("token")
    inputs = x.shape[1]
    load = functools.partial(plgpu.load, layout=_layout(inputs), optimized=False)
    values = load(x.at[token]).astype(jnp.float32)
    weights = load(norm.weight).astype(jnp.float32)
    shifts = None if bias is None else load(bias).astype(jnp.float32)
    if shifts is not None:
        values -= values.sum() / inputs
    y = norm.scaled(values * norm_factor(jnp.square(values).sum(), inputs, norm.eps), weights)
    store_anyhow(out.at[token], (y if shifts is None else y + shifts).astype(out.dtype))


def _layout(inputs: int) -> Any:
    if inputs % _THREADS == 0:
        return plgpu.Layout.WG_STRIDED((inputs,), vec_size=math.gcd(inputs // _THREADS, _LONGEST_VECTOR))
    # The row does not divide among four warps, so each takes all of it.
    tiling = plgpu.Tiling(((64,), (2,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1)
