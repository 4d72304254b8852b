"""A warpgroup's running softmax for 64 rows of queries, which stay in its registers while pages pass through a ring."""

from collections.abc import Callable
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.kernels.sm80 import registers
from specjax.kernels.sm90 import BY_ROW, ROWS, Ref, across
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.sm90.fold import FLOOR, Fold

type Take = Callable[[int], Ref]  # waits for a page's keys, given 0, and then for its values, given 1

SUM = plgpu.Layout.WGMMA  # the sums of four warps' matrix instructions, one above the other, lie as in Hopper's
_LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16)
_RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16)


def tile_rows(layout: Any = SUM) -> Int[Array, " 64"]:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=layout.reduce(1))


def load_queries(queries: Ref, first: Int[Array, ""]) -> Float[Array, "64 D"]:
    """Past the last row, that row again."""
    return registers.take_rows(queries, jnp.minimum(first + tile_rows(_LEFT), queries.shape[0] - 1), _LEFT)


def nothing(dim: int) -> Fold:
    return Fold(
        _zeros(dim),
        plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), BY_ROW),
        plgpu.layout_cast(jnp.full(ROWS, FLOOR, jnp.float32), BY_ROW),
    )


def add_page(
    so_far: Fold, queries: Float[Array, "64 D"], take: Take, masked: Callable[[Array], Array], scale: float
) -> Fold:
    """A page that a row does not see changes no bit of its sums."""
    keys = plgpu.load(take(0).transpose((1, 0)), layout=_RIGHT)
    scores = masked(plgpu.mma(_zeros(PAGE_SIZE), queries, keys))
    top = jnp.maximum(so_far.top, scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - across(top, PAGE_SIZE))
    fade = jnp.exp2(so_far.top - top)
    total = so_far.total * fade + weights.sum(axis=1)
    faded = so_far.weighted * across(fade, queries.shape[1])
    rounded = as_left(weights, queries.dtype)
    values = plgpu.load(take(1), layout=_RIGHT)
    return Fold(plgpu.mma(faded, rounded, values), total, top)


def as_left(x: Float[Array, "64 columns"], dtype: jnp.dtype) -> Float[Array, "64 columns"]:
    """A sum, rounded, as a left operand. Pallas does not know that a thread has the same entries in both."""

    @plgpu.inline_mgpu(arg_types=(SUM,), return_type=plgpu.ShapeDtypeStruct(x.shape, dtype, _LEFT))
    def rename(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout = _LEFT.to_mgpu()
        registers = x.astype(mgpu.utils.dtype_to_ir_type(dtype)).registers.reshape(layout.registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return rename(x)


def _zeros(columns: int) -> Float[Array, "64 columns"]:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), SUM)
