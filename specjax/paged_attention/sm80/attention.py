"""Paged attention for trees, steps and chunks. How its blocks are spread follows the batch, and changes no bit.

The masks, the lanes and the arithmetic that adds them are those of the Hopper kernels.
"""

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.kernels.device import device_profile
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.sm80.launch import COMPILER_PARAMS
from specjax.kernels.sm90 import ROWS
from specjax.paged_attention.masks import View
from specjax.paged_attention.pool import Pool, QuantizedPool
from specjax.paged_attention.sm80.lanes import attend_lanes
from specjax.paged_attention.sm80.merge import merge
from specjax.paged_attention.sm80.nodes import attend_near
from specjax.paged_attention.sm80.stages import CodeStages, FloatStages
from specjax.paged_attention.sm90.block import Block, Work
from specjax.paged_attention.sm90.mask import page_masks

_FOLDING_TILES = 1.0  # for each SM. With more, a block for each lane gains less than the merge costs


@lowered_once("scale")
def attend(
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    sink_logits: Float[Array, " H"] | None,
    *,
    scale: float,
) -> Float[Array, "B Q H D"]:
    batch, count, heads, dim = queries.shape
    kv_heads = pool.data.shape[3]
    group = heads // kv_heads
    rows = count * group
    tiles = pl.cdiv(rows, ROWS)
    is_tree = view.order is not None and view.order.depth > 0
    work = Work(
        lanes=min(pool.lanes, view.table.shape[1]),
        has_near=view.order is not None and not is_tree,
        folds=batch * kv_heads * tiles > _FOLDING_TILES * device_profile().sms,
        scale=scale,
    )
    blocks = 1 if work.folds else work.lanes + work.has_near

    by_head = queries.reshape(batch, count, kv_heads, group, dim).swapaxes(1, 2).reshape(-1, rows, dim)
    sinks = None if sink_logits is None else sink_logits.reshape(kv_heads, group)
    near = attend_near(by_head, pool, layer, view, scale) if is_tree else None
    folded_in = (near, sinks) if work.folds else (None, None)
    stages = CodeStages if isinstance(pool, QuantizedPool) else FloatStages
    parts, log_totals = plgpu.kernel(
        lambda *operands, stages: attend_lanes(Block(*operands, work=work), stages),
        out_type=[
            jax.ShapeDtypeStruct((blocks, len(by_head), rows if work.folds else rows + -rows % 8, dim), queries.dtype),
            jax.ShapeDtypeStruct((blocks, len(by_head), tiles * ROWS), jnp.float32),
        ],
        scratch_types={"stages": stages.scratch(dim, queries.dtype)},
        grid=(tiles, blocks, len(by_head)),
        grid_names=("tile", "lane", "head"),
        kernel_name="paged_attention_sm80",
        compiler_params=COMPILER_PARAMS,
    )(by_head, pool, layer[None], view.table, *page_masks(view, group, ROWS), *folded_in)

    if not work.folds:
        return merge(parts, log_totals, near, sinks, queries.shape)
    return parts.reshape(batch, kv_heads, count, group, dim).swapaxes(1, 2).reshape(queries.shape)
