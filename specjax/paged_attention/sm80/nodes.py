"""The near pages of a tree's nodes. A block takes one node, and lays its ancestors where plain decoding would have."""

import functools
import math

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.sm80 import copies, registers
from specjax.kernels.sm80.launch import COMPILER_PARAMS
from specjax.kernels.sm80.ring import Ring
from specjax.kernels.sm90 import BY_ROW, ROWS, Ref, across
from specjax.paged_attention.masks import View
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool, QuantizedPool
from specjax.paged_attention.sm80.softmax import SUM, add_page, load_queries, nothing, tile_rows
from specjax.paged_attention.sm80.stages import FloatStages
from specjax.paged_attention.sm90.block import bits_of
from specjax.paged_attention.sm90.fold import Fold
from specjax.paged_attention.sm90.nodes import near_records, widened_near_pages


def attend_near(
    queries: Float[Array, "B*Hkv R D"], pool: Pool, layer: Int[Array, ""], view: View, scale: float
) -> tuple[Float[Array, "B*Hkv _ D"], Float[Array, "B*Hkv _"]]:
    """Each row's part and the log of its total, with room for whole tiles."""
    heads, rows, dim = queries.shape
    count = view.mask.shape[1]
    padded = rows + -rows % ROWS
    if isinstance(pool, QuantizedPool):
        assert view.order is not None
        pool, view = widened_near_pages(pool, layer, view, view.order, queries.dtype)
        layer = jnp.zeros_like(layer)
    return plgpu.kernel(
        functools.partial(_kernel, scale=math.log2(math.e) * scale),
        out_type=(
            jax.ShapeDtypeStruct((heads, padded, dim), queries.dtype),
            jax.ShapeDtypeStruct((heads, padded), jnp.float32),
        ),
        scratch_types=FloatStages.scratch(dim, queries.dtype)._asdict(),
        grid=(pl.cdiv(rows // count, ROWS), count, heads),
        grid_names=("tile", "node", "head"),
        kernel_name="paged_attention_sm80_nodes",
        compiler_params=COMPILER_PARAMS,
    )(queries, pool.data, layer[None], *near_records(pool, view))


def _kernel(
    queries: Ref,
    data: Ref,
    layer: Ref,
    records: Ref,
    indices: Ref,
    parts: Ref,
    log_totals: Ref,
    *,
    buffers: Ref,
    scale: float,
) -> None:
    _, rows, dim = queries.shape
    group = rows // records.shape[1]
    head = lax.axis_index("head")
    node = lax.axis_index("node")
    sequence = lax.div(head, data.shape[3])
    kv_head = lax.rem(head, data.shape[3])
    first_row = node * group + lax.axis_index("tile") * ROWS
    record = records.at[sequence, node]
    steps = record[0]
    ring = Ring(buffers.shape[0], 2 * steps)

    def fetch(turn: Array, stage: Array) -> None:
        slots = pl.ds(lax.div(turn, 2) * PAGE_SIZE, PAGE_SIZE)
        source = data.at[layer[0], :, lax.rem(turn, 2), kv_head]
        copies.start_gather(source, buffers.at[stage], indices.at[sequence, node, slots])

    def add_step(step: Array, so_far: Fold) -> Fold:
        low, high = (record[1 + 2 * step + half].astype(jnp.uint32) for half in range(2))

        def masked(scores: Float[Array, "64 64"]) -> Float[Array, "64 64"]:
            return jnp.where(bits_of(low, high, scores.shape, 1, SUM), scores, -jnp.inf)

        return add_page(so_far, own_queries, lambda kind: buffers.at[ring.take(2 * step + kind, fetch)], masked, scale)

    own_queries = load_queries(queries.at[head], first_row)
    ring.fill(fetch)
    fold = lax.fori_loop(0, steps, add_step, nothing(dim))
    part, log_total = fold.part(functools.partial(across, columns=dim), parts.dtype)
    own = first_row + tile_rows()
    own = jnp.where(own < (node + 1) * group, own, -1)
    registers.put_rows(parts.at[head], own, part, SUM)
    registers.put_rows(log_totals.at[head], own, log_total, BY_ROW)
