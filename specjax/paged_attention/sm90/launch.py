"""How attention's blocks are spread over the card. That follows the batch, and changes no bit of a query's result."""

import functools

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.kernels.device import device_profile
from specjax.kernels.sm90 import in_eights
from specjax.paged_attention.masks import View
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.sm90.block import Block, Kernel, Work
from specjax.paged_attention.sm90.mask import page_masks
from specjax.paged_attention.sm90.merge import merge
from specjax.paged_attention.sm90.nodes import attend_near

_FEW_PAGES = 8  # of a table whose rows mostly fill one or two, for which a merge costs more than it saves


def launch(
    kernel: Kernel,
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""],
    view: View,
    scale: float,
    sink_logits: Float[Array, " H"] | None,
) -> Float[Array, "B Q H D"]:
    batch, count, heads, dim = queries.shape
    kv_heads = pool.data.shape[3]
    group = heads // kv_heads
    rows = count * group
    tiles = pl.cdiv(rows, kernel.rows)
    is_tree = view.order is not None and view.order.depth > 0
    fills_the_card = 2 * batch * kv_heads * tiles > kernel.blocks_per_sm * device_profile().sms
    work = Work(
        lanes=min(pool.lanes, view.table.shape[1]),
        has_near=view.order is not None and not is_tree,
        folds=fills_the_card or (view.table.shape[1] <= _FEW_PAGES and count == 1),
        scale=scale,
    )
    blocks = 1 if work.folds else work.lanes + work.has_near

    by_head = queries.reshape(batch, count, kv_heads, group, dim).swapaxes(1, 2).reshape(-1, rows, dim)
    sinks = None if sink_logits is None else sink_logits.reshape(kv_heads, group)
    masks, bounds = page_masks(view, group, kernel.rows)
    near_pages = functools.partial(attend_near, by_head, pool, layer, view, scale)
    near = near_pages(padded_rows=masks.shape[-1]) if is_tree and work.folds else None
    by_head = in_eights(by_head)
    overshoot = 8 if is_tree else 0  # a node reads eight rows from its own first
    part_rows = by_head.shape[1] if work.folds else rows + -rows % 8 + overshoot
    parts, log_totals = plgpu.kernel(
        lambda *operands, **scratch: kernel.body(Block(*operands, work=work), **scratch),
        out_type=[
            jax.ShapeDtypeStruct((blocks, len(by_head), part_rows, dim), queries.dtype),
            jax.ShapeDtypeStruct((blocks, len(by_head), masks.shape[-1] + overshoot), jnp.float32),
        ],
        scratch_types=kernel.scratch,
        grid=(tiles, blocks, len(by_head)),
        grid_names=("tile", "lane", "head"),
        num_threads=kernel.warpgroups,
        thread_name="warpgroup",
        kernel_name="paged_attention",
        compiler_params=kernel.params,
    )(by_head, pool, layer[None], view.table, masks, bounds, near, sinks if work.folds else None)

    if not work.folds:
        far = parts, log_totals, sinks
        return near_pages(far=far) if is_tree else merge(*far, queries.shape)
    return parts[0, :, :rows].reshape(batch, kv_heads, count, group, dim).swapaxes(1, 2).reshape(queries.shape)
