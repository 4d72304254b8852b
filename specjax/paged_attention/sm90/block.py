"""A block's share of attention: one key head of one sequence, a tile of the queries that read it, and some pages.

The queries of a group are rows of the same tile, so a page is fetched once for all of them. A row's far pages are dealt
out in turn to `Pool.lanes` lanes, and its near pages are one lane more. A block takes one lane or all, and its steps
count through the pages of those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from specjax.kernels import l2
from specjax.kernels.sm90 import COMPILER_PARAMS, Ref
from specjax.paged_attention.masks import WORD
from specjax.paged_attention.pages import PAGE_SIZE, SPARE_PAGE
from specjax.paged_attention.sm90.mask import Bounds

type Words = list[UInt32[Array, " rows"]]  # a page's mask, in two halves


class Kernel(NamedTuple):
    body: Callable[..., None]  # takes a `Block`, then the scratch by name
    scratch: dict[str, Any]
    rows: int  # of a block's tile
    warpgroups: int
    blocks_per_sm: int = 1
    params: plgpu.CompilerParams = COMPILER_PARAMS


class Work(NamedTuple):
    """How one launch is divided."""

    lanes: int  # of far pages
    has_near: bool  # whether it takes the near pages too
    folds: bool  # whether one block takes all lanes, and adds them up
    scale: float


class Block:
    def __init__(
        self,
        queries: Ref,
        pool: Any,
        layer: Ref,
        table: Ref,
        masks: Ref,
        bounds: Ref,
        near: tuple[Ref, Ref] | None,
        sink_logits: Ref | None,
        parts: Ref,
        log_totals: Ref,
        *,
        work: Work,
    ) -> None:
        """`near` is the part and the log of its total that another kernel made of a tree's near pages."""
        head = lax.axis_index("head")
        self._sequence = lax.div(head, pool.data.shape[3])
        l2.bring_near(table.at[self._sequence])  # which of its entries are wanted is known only after another load
        self.pool = pool
        self.layer = layer[0]
        self.folds = work.folds
        self.scale = math.log2(math.e) * work.scale
        self.kv_head = lax.rem(head, pool.data.shape[3])
        # Later tiles of a causal chunk see more pages, so they start first.
        self.tile = bounds.shape[1] - 1 - lax.axis_index("tile")
        self._table = table
        self._masks = masks
        self._lane = lax.axis_index("lane")
        self._lanes = work.lanes
        self._bounds = Bounds(*(bounds[self._sequence, self.tile, index] for index in range(len(Bounds._fields))))
        self.queries = queries.at[head]
        self.near = near and (near[0].at[head], near[1].at[head])
        self.sink_logits = None if sink_logits is None else sink_logits.at[self.kv_head]
        self.part = parts.at[self._lane, head]
        self.log_total = log_totals.at[self._lane, head]

        far = self._bounds.far
        near_steps = self._bounds.near_stop - self._bounds.near_start if work.has_near else 0
        if work.folds:
            self._far_steps = far
            self.steps = far + near_steps
            self.lanes = jnp.minimum(far, work.lanes) + work.has_near
        else:
            is_far = self._lane < work.lanes
            self._far_steps = jnp.where(is_far, lax.div(far - self._lane + work.lanes - 1, work.lanes), 0)
            self.steps = jnp.where(is_far, self._far_steps, near_steps)

    def lane_end(self, lane: Array) -> Array:
        """The step after the last of this lane, in a block that folds. Lanes with no far page are left out."""
        each, longer = self._per_lane()
        is_far = lane < jnp.minimum(self._far_steps, self._lanes)
        return jnp.where(is_far, (lane + 1) * each + jnp.minimum(lane + 1, longer), self.steps)

    def _per_lane(self) -> tuple[Array, Array]:
        """How many far pages each lane has, and how many lanes have one more."""
        return lax.div(self._far_steps, self._lanes), lax.rem(self._far_steps, self._lanes)

    def _column(self, step: Array | int) -> Array:
        lane, turn = self._lane, step
        if self.folds:
            each, longer = self._per_lane()
            in_longer = step < longer * (each + 1)
            size = jnp.where(in_longer, each + 1, jnp.maximum(each, 1))
            offset = jnp.where(in_longer, step, step - longer)
            lane = lax.div(offset, size)
            turn = offset - lane * size
        near = self._bounds.near_start + step - self._far_steps
        return jnp.where(step < self._far_steps, lane + turn * self._lanes, near)

    # Page ids and mask words are read a step or more before they are needed, so a read may overshoot.

    def page(self, step: Array | int) -> Array:
        return self._table[self._sequence, jnp.minimum(self._column(step), self._table.shape[1] - 1)]

    def words(self, step: Array | int, rows: Any, layout: Any) -> Words:
        page = jnp.clip(self._column(step) - self._bounds.first_masked, 0, self._masks.shape[2] - 1)
        words = self._masks.at[self._sequence, jnp.where(step < self._far_steps, 0, 1), page]
        return [plgpu.load(words.at[half, rows], layout=layout, optimized=False) for half in range(2)]

    def written(self, step: Array) -> Array:
        """The step's page may hold garbage from this slot on."""
        return jnp.where(self.page(step) == SPARE_PAGE, 0, self._bounds.end - self._column(step) * PAGE_SIZE)

    def masked(self, step: Array, scores: Float[Array, "_ _"], words: Words, *, slot_axis: int) -> Float[Array, "_ _"]:
        def hidden() -> Float[Array, "_ _"]:
            low, high = (lax.broadcast_in_dim(word, scores.shape, [1 - slot_axis]) for word in words)
            return jnp.where(bits_of(low, high, scores.shape, slot_axis, plgpu.Layout.WGMMA), scores, -jnp.inf)

        return lax.cond(self._column(step) < self._bounds.whole, lambda: scores, hidden)


def bits_of(low: Array, high: Array, shape: tuple[int, ...], slot_axis: int, layout: Any) -> Bool[Array, "_ _"]:
    """A page's mask, with a bit for each slot along one axis."""
    slot = plgpu.broadcasted_iota(jnp.uint32, shape, slot_axis, layout=layout)
    return lax.shift_right_logical(jnp.where(slot < WORD, low, high), slot & (WORD - 1)) & 1 == 1
