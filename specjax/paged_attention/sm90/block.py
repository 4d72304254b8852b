"""How the attention kernels divide their work.

A block takes one key head of one sequence, a tile of the queries that read it, and every n-th page. The queries of a
group are rows of the same tile, so a page is fetched once for all of them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.kernels.device import device_profile
from specjax.kernels.sm90 import COMPILER_PARAMS, Ref
from specjax.paged_attention.masks import WORD, View
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.sm90.mask import page_masks
from specjax.paged_attention.sm90.merge import merge

type Words = list[UInt32[Array, " rows"]]  # a page's mask, in two halves

FLOOR = -1e30  # a finite stand-in for the maximum of no scores
_MAX_SPLITS = 33  # of heads up to 128 wide: the merge holds them all in registers


class Kernel(NamedTuple):
    body: Callable[..., None]  # takes a `Block`, then the scratch by name
    scratch: dict[str, Any]
    rows: int  # of a block's tile
    warpgroups: int
    blocks_per_sm: int = 1
    params: plgpu.CompilerParams = COMPILER_PARAMS


class Block:
    """One block's share of the operands. Its step i reads the column `split + i * splits` of the table."""

    def __init__(
        self,
        queries: Ref,
        pool: Any,
        layer: Ref,
        table: Ref,
        masks: Ref,
        bounds: Ref,
        parts: Ref,
        log_totals: Ref,
        *,
        scale: float,
    ) -> None:
        self.pool, self.layer, self._table, self._masks = pool, layer[0], table, masks
        self._split, self._splits, head = lax.axis_index("split"), parts.shape[0], lax.axis_index("head")
        self._sequence, self.kv_head = lax.div(head, pool.data.shape[3]), lax.rem(head, pool.data.shape[3])
        # Later tiles of a causal chunk see more pages, so they start first.
        self.tile = bounds.shape[1] - 1 - lax.axis_index("tile")
        self._first_masked, self._whole, seen, self._end = (bounds[self._sequence, self.tile, i] for i in range(4))
        self.steps = lax.div(seen - self._split + self._splits - 1, self._splits)
        self.queries, self.part = queries.at[head], parts.at[self._split, head]
        self.log_total = log_totals.at[self._split, head]
        self.scale = math.log2(math.e) * scale

    def _column(self, step: Array | int) -> Array:
        return self._split + step * self._splits

    # Page ids and mask words are read a step or more before they are needed, so a read may overshoot.

    def page(self, step: Array | int) -> Array:
        return self._table[self._sequence, jnp.minimum(self._column(step), self._table.shape[1] - 1)]

    def words(self, step: Array | int, rows: Any, layout: Any) -> Words:
        page = jnp.clip(self._column(step) - self._first_masked, 0, self._masks.shape[1] - 1)
        words = self._masks.at[self._sequence, page]
        return [plgpu.load(words.at[half, rows], layout=layout, optimized=False) for half in range(2)]

    def written(self, step: Array) -> Array:
        """The step's page may hold garbage from this slot on."""
        return self._end - self._column(step) * PAGE_SIZE

    def masked(self, step: Array, scores: Float[Array, "_ _"], words: Words, *, slot_axis: int) -> Float[Array, "_ _"]:
        def seen() -> Bool[Array, "_ _"]:
            low, high = (lax.broadcast_in_dim(word, scores.shape, [1 - slot_axis]) for word in words)
            slot = plgpu.broadcasted_iota(jnp.uint32, scores.shape, slot_axis, layout=plgpu.Layout.WGMMA)
            return lax.shift_right_logical(jnp.where(slot < WORD, low, high), slot & (WORD - 1)) & 1 == 1

        return lax.cond(self._column(step) < self._whole, lambda: scores, lambda: jnp.where(seen(), scores, -jnp.inf))


def launch(
    kernel: Kernel, queries: Float[Array, "B Q H D"], pool: Pool, layer: Int[Array, ""], view: View, scale: float
) -> Float[Array, "B Q H D"]:
    batch, count, heads, dim = queries.shape
    kv_heads = pool.data.shape[3]
    group = heads // kv_heads
    rows = count * group
    tiles = pl.cdiv(rows, kernel.rows)
    room = kernel.blocks_per_sm * device_profile().sms // (batch * kv_heads * tiles)
    splits = max(1, min(room, view.table.shape[1], _MAX_SPLITS // pl.cdiv(dim, 128)))

    # A copy moves whole groups of 8 rows, or one short group. It fills with zeros, or drops, what lies past the end.
    folded = queries.reshape(batch, count, kv_heads, group, dim).swapaxes(1, 2).reshape(-1, rows, dim)
    if rows > 8:
        folded = jnp.pad(folded, [(0, 0), (0, -rows % 8), (0, 0)])
    part_rows = rows + -rows % 8 if splits > 1 else folded.shape[1]
    masks, bounds = page_masks(view, group, kernel.rows)
    parts, log_totals = plgpu.kernel(
        lambda *operands, **scratch: kernel.body(Block(*operands, scale=scale), **scratch),
        out_type=[
            jax.ShapeDtypeStruct((splits, len(folded), part_rows, dim), queries.dtype),
            jax.ShapeDtypeStruct((splits, len(folded), masks.shape[-1]), jnp.float32),
        ],
        scratch_types=kernel.scratch,
        grid=(tiles, splits, len(folded)),
        grid_names=("tile", "split", "head"),
        num_threads=kernel.warpgroups,
        thread_name="warpgroup",
        kernel_name="paged_attention",
        compiler_params=kernel.params,
    )(folded, pool, layer[None], view.table, masks, bounds)

    if splits > 1:
        return merge(parts, log_totals, queries.shape)
    return parts[0, :, :rows].reshape(batch, kv_heads, count, group, dim).swapaxes(1, 2).reshape(queries.shape)
