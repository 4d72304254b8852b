"""Ranks one level of a draft tree: each node's best children, and then the best of them all. XLA takes five launches.

A block takes one row of the batch, and a warp a node at a time. A score's last bits make way for its place, so that one
maximum finds both. Drafts need no more than the rest.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.sm80 import registers
from specjax.kernels.sm90 import LANE_PARAMS, Ref, store_anyhow

PLACES = 32  # the most nodes of a level, and the most children of a node
_WARPS = 4
_PLACE_BITS = np.uint32(PLACES**2 - 1)
_SIGN = np.uint32(2**31)
_BY_WARP = plgpu.Layout.TILED(plgpu.Tiling(((_WARPS, PLACES), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
_IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((PLACES,), (1,))), warp_dims=(plgpu.Replicated(_WARPS),), lane_dims=(-2,), vector_dim=-1
)


@lowered_once("width")
def rank_level(
    logits: Float[Array, "B K G"], log_probs: Float[Array, "B _"], *, width: int
) -> tuple[Float[Array, "B R 32"], Int[Array, "B R 32"], Float[Array, "B 32"], Int[Array, "B 32"]]:
    """From each node's finite logits and its own summed log-probability. G is in 32s, and at most 1,024.

    The first two results are each node's `width` best children, best first, as their summed log-probabilities and
    their columns. R is `width` or a little more, and the other entries have -inf. The last two are the `width` best of
    all those, as their scores and as `node * width + rank`.
    """
    batch, nodes, groups = logits.shape
    tile = (width + -width % _WARPS, PLACES)
    return plgpu.kernel(
        functools.partial(_kernel, nodes=nodes, width=width),
        out_type=tuple(
            jax.ShapeDtypeStruct((batch, *shape), dtype)
            for shape in (tile, (PLACES,))
            for dtype in (jnp.float32, jnp.int32)
        ),
        scratch_types=[plgpu.SMEM(tile, jnp.float32)],
        grid=(batch,),
        grid_names=("row",),
        kernel_name="rank_level",
        compiler_params=LANE_PARAMS,
    )(logits.reshape(-1, groups), log_probs)


def _kernel(
    logits: Ref,
    log_probs: Ref,
    summed: Ref,
    columns: Ref,
    best: Ref,
    chosen: Ref,
    shared: Ref,
    *,
    nodes: int,
    width: int,
) -> None:
    row = lax.axis_index("row")
    node = plgpu.broadcasted_iota(jnp.int32, shared.shape[:1], 0, layout=_BY_WARP.reduce(1))
    own = registers.take_rows(logits, row * nodes + jnp.minimum(node, nodes - 1), _BY_WARP)
    parents = plgpu.layout_cast(jnp.full(node.shape, -jnp.inf, jnp.float32), _BY_WARP.reduce(1))
    for index in range(nodes):
        parents = jnp.where(node == index, log_probs[row, index], parents)

    top = own.max(axis=1)
    log_total = top + jnp.log(jnp.exp(own - _spread(top, own.shape)).sum(axis=1))
    children, their_columns = _best(own, width, _BY_WARP)
    scores = _without_place(
        _spread(parents, shared.shape) + jnp.minimum(children - _spread(log_total, shared.shape), 0)
    )
    for target, value in ((summed.at[row], scores), (columns.at[row], their_columns), (shared, scores)):
        store_anyhow(target, value)

    every = plgpu.load(shared, layout=_IN_EACH_WARP, optimized=False).reshape(-1)
    scores, places = _best(every, width, _IN_EACH_WARP)
    store_anyhow(best.at[row], scores)
    store_anyhow(chosen.at[row], lax.div(places, PLACES) * width + lax.rem(places, PLACES))


def _best(x: Float[Array, "... N"], count: int, layout: Any) -> tuple[Float[Array, "... 32"], Int[Array, "... 32"]]:
    """The `count` largest along the last axis, and their places. Of equal ones below zero, the first comes first."""
    axis = x.ndim - 1
    bits = _bits(_without_place(x)) | plgpu.broadcasted_iota(jnp.uint32, x.shape, axis, layout=layout)
    keys = jnp.where(bits >= _SIGN, ~bits, bits | _SIGN)  # they sort as the floats do
    rank = plgpu.broadcasted_iota(jnp.int32, (*x.shape[:-1], PLACES), axis, layout=layout)

    def find_next(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        last, found = carry
        # The difference wraps around, and so is largest for the key just below the last.
        last += (keys - _spread(last, keys.shape)).max(axis=axis)
        return last, jnp.where(rank == index, _spread(last, rank.shape), found)

    top = keys.max(axis=axis)
    _, found = lax.fori_loop(1, count, find_next, (top, _spread(top, rank.shape)))
    bits = jnp.where(found >= _SIGN, found ^ _SIGN, ~found)
    scores = lax.bitcast_convert_type(bits & ~_PLACE_BITS, jnp.float32)
    return jnp.where(rank < count, scores, -jnp.inf), (bits & _PLACE_BITS).astype(jnp.int32)


def _spread(x: Array, shape: tuple[int, ...]) -> Array:
    """Each node's number along its row, or a single one along a vector."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, range(x.ndim)), _BY_WARP if x.ndim else _IN_EACH_WARP)


def _bits(x: Float[Array, "..."]) -> UInt32[Array, "..."]:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _without_place(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return lax.bitcast_convert_type(_bits(x) & ~_PLACE_BITS, jnp.float32)
