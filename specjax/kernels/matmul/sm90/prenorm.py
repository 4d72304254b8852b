"""The part of a norm that comes before the sum, for more tokens than a matmul's blocks could each norm for itself."""

import functools
import itertools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.sm90.formula import add_squares, no_squares, norm_factor
from specjax.kernels.norm import Norm
from specjax.kernels.sm90 import COMPILER_PARAMS, EIGHT_ROWS, ROWS, Ref, store_anyhow

_AT_ONCE = 2048  # inputs that are loaded before any is stored, as each trip to memory is waited for


@lowered_once("segments")
def prenorm(x: Float[Array, "T K"], norm: Norm, *, segments: tuple[int, ...]) -> tuple[Float[Array, "T K"], Array]:
    """The tokens times the norm's weight, and each one's `norm_factor`, with room for whole tiles. T is in eights."""
    return plgpu.kernel(
        functools.partial(_kernel, segments=segments),
        out_type=(
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            jax.ShapeDtypeStruct((len(x) + -len(x) % (2 * ROWS),), jnp.float32),
        ),
        grid=(len(x) // 8,),
        grid_names=("tokens",),
        kernel_name="prenorm",
        compiler_params=COMPILER_PARAMS.replace(unsafe_no_auto_barriers=True),  # nothing is read back
    )(x, norm)


def _kernel(x: Ref, norm: Any, scaled: Ref, factors: Ref, *, segments: tuple[int, ...]) -> None:
    rows = pl.ds(lax.axis_index("tokens") * 8, 8)
    inputs = x.shape[1]
    squares = [no_squares(8) for _ in segments[1:]]
    for first in range(0, inputs, _AT_ONCE):
        last = min(first + _AT_ONCE, inputs)
        columns = pl.ds(first, last - first)
        values = plgpu.load(x.at[rows, columns], layout=EIGHT_ROWS, optimized=False)
        weights = plgpu.load(norm.weight.at[columns], layout=EIGHT_ROWS.reduce(0), optimized=False)
        store_anyhow(scaled.at[rows, columns], norm.scaled(values, lax.broadcast_in_dim(weights, values.shape, [1])))
        for index, (start, stop) in enumerate(itertools.pairwise(segments)):
            if start < last and stop > first:
                own = values[:, max(start, first) - first : min(stop, last) - first]
                squares[index] = add_squares(squares[index], own)
    total = functools.reduce(jnp.add, [each.sum(axis=1) for each in squares])
    store_anyhow(factors.at[rows], norm_factor(total, inputs, norm.eps))
