"""The grouped matmul, with the bias and the activation, as one kernel. Only the tiles in use are read or written."""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.experts.parts import ExpertActivation, Pairing, Projection
from specjax.kernels.experts.sm90 import plan as planning
from specjax.kernels.experts.sm90.bands import Band, Bands, Sums, stage_barriers
from specjax.kernels.experts.sm90.common import COMPILER_PARAMS, FOUR_ROWS, VECTOR, load
from specjax.kernels.experts.sm90.plan import Buffers
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.sm90 import ROWS, Ref, store_anyhow

# `FOUR_ROWS`, with two neighbours in the place of each element.
_PAIRS = plgpu.Layout.TILED(plgpu.Tiling(((4, 32, 2),)), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


@lowered_once("activation")
def matmul(
    x: Float[Array, "#tiles M K"],
    projection: Projection,
    experts: Int[Array, " tiles"],
    used: Int[Array, "1"] | None,
    *,
    activation: ExpertActivation | None,
) -> Float[Array, "tiles M N"]:
    """M is 1 or a multiple of 8. Without `used`, a tile is in use if its expert's id is in range."""
    height = x.shape[1]
    pairing: Pairing = "single" if activation is None else activation.pairing
    plan = planning.choose(len(experts), height, projection, pairing, x.dtype)
    buffers = planning.buffers(plan, height, projection.weight, x.dtype)
    bands = len(experts) * pl.cdiv(projection.outputs, plan.pieces * ROWS)
    blocks = bands if used is None else min(bands, plan.blocks)
    channels = projection.outputs // (1 if pairing == "single" else 2)
    return plgpu.kernel(
        functools.partial(_kernel, activation=activation, pairing=pairing, blocks=blocks),
        out_type=jax.ShapeDtypeStruct((len(experts), height, channels), x.dtype),
        scratch_types={"buffers": buffers, "ready": stage_barriers(plan, buffers)},
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=f"grouped_matmul_{projection.outputs}x{x.shape[2]}",
        compiler_params=COMPILER_PARAMS,
    )(x, projection, experts, used)


def _kernel(
    x: Ref,
    projection: Any,  # a `Projection` of references
    experts: Ref,
    used: Ref | None,
    out: Ref,
    *,
    buffers: Buffers,
    ready: Ref,
    activation: ExpertActivation | None,
    pairing: Pairing,
    blocks: int,
) -> None:
    _, height, channels = out.shape
    pieces = buffers.words.shape[1]
    width = pieces * ROWS * channels // projection.outputs  # a band's channels
    across = pl.cdiv(channels, width)
    block = lax.axis_index("block")
    bands = Bands(x, projection.weight, projection.bias, buffers, ready)

    def corner(turn: Array) -> tuple[Array, Array]:
        """A band's tile and first channel."""
        band = block + turn * blocks
        return lax.div(band, across), lax.rem(band, across) * width

    def locate(turn: Array) -> Band:
        tile, channel = corner(turn)
        first = 2 * channel if pairing == "neighbours" else channel
        stride = channels if pairing == "halves" else ROWS
        # A piece past the end repeats the last one, and is not stored.
        rows = [jnp.minimum(first + piece * stride, projection.outputs - ROWS) for piece in range(pieces)]
        return tile if len(x) > 1 else 0, [experts[tile] * projection.outputs + row for row in rows]

    def finish(turn: Array, sums: Sums) -> None:
        tile, channel = corner(turn)
        for first in range(0, height, len(buffers.product)):
            if first:
                plgpu.commit_smem()
            bands.stash(sums, first)
            plgpu.commit_smem()
            outputs = _by_channel(buffers.product, pairing, width, is_lone=height == 1)
            y = outputs[0] if activation is None else activation(*outputs)
            rows = 0 if height == 1 else pl.ds(first, len(y))
            for start in range(0, width, ROWS):
                run = y[..., start : min(start + ROWS, width)].astype(out.dtype)
                place = out.at[tile, rows, pl.ds(channel + start, run.shape[-1])]
                pl.when(channel + start < channels)(functools.partial(store_anyhow, place, run))

    if used is None:
        expert = experts[lax.div(block, across)]
        count = jnp.where((expert >= 0) & (expert < projection.experts), 1, 0)
    else:
        count = lax.div(used[0] * across - block + blocks - 1, blocks)
    bands.run(count, locate, finish)


def _by_channel(product: Ref, pairing: Pairing, width: int, *, is_lone: bool) -> list[Float[Array, "*tokens width"]]:
    if pairing == "neighbours":
        return neighbours(product, width, is_lone=is_lone)
    rows, layout = (0, VECTOR) if is_lone else (slice(None), FOUR_ROWS)
    starts = (0, width) if pairing == "halves" else (0,)
    return [load(product.at[rows, pl.ds(start, width)], layout) for start in starts]


def neighbours(product: Ref, width: int, *, is_lone: bool) -> list[Float[Array, "*tokens width"]]:
    """Neither a load nor a slice can take every other column, but a reduction over each pair can."""
    rows, layout = (0, _PAIRS.reduce(0)) if is_lone else (slice(None), _PAIRS)
    pairs = load(product.reshape(len(product), product.shape[1] // 2, 2).at[rows, :width], layout)
    side = plgpu.broadcasted_iota(jnp.int32, pairs.shape, pairs.ndim - 1, layout=layout)
    return [jnp.where(side == which, pairs, 0).sum(axis=-1) for which in range(2)]
