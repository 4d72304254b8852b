"""The kernel that reads pages in place. A block takes one lane of a tile's pages, or folds them all; see `Block`."""

import functools

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.kernels.sm80 import registers
from specjax.kernels.sm80.ring import Ring
from specjax.kernels.sm90 import BY_ROW, ROWS, Ref, across, store_anyhow
from specjax.paged_attention.sm80.softmax import SUM, add_page, load_queries, nothing, tile_rows
from specjax.paged_attention.sm80.stages import CodeStages, FloatStages, Place
from specjax.paged_attention.sm90.block import Block, Words
from specjax.paged_attention.sm90.fold import Fold, over_lanes

# A step's mask, its page's written slots and what it will fetch. They are looked up a step before.
type Ahead = tuple[Words, Int[Array, ""], list[Place]]


def attend_lanes(block: Block, stages: FloatStages | CodeStages) -> None:
    """The ring takes two turns for each step: one for a page's keys, and one for its values."""
    count, dim = block.queries.shape
    ring = Ring(stages.buffers.shape[0], 2 * block.steps)
    first_row = block.tile * ROWS
    rows = pl.ds(first_row, ROWS)
    spread = functools.partial(across, columns=dim)

    def place_of(turn: Array) -> Place:
        step = lax.div(turn, 2)
        return block.page(step), block.written(step)

    def fetch(place: Place, turn: Array, stage: Array) -> None:
        stages.fetch(block, place, lax.rem(turn, 2), stage)

    def look_ahead(step: Array) -> Ahead:
        places = [place_of(2 * step + kind + ring.stages - 1) for kind in range(2)]
        return block.words(step, rows, BY_ROW), block.written(step), places

    def add_step(step: Array, carry: tuple[Fold, Ahead]) -> tuple[Fold, Ahead]:
        so_far, (words, written, places) = carry
        ahead = look_ahead(step + 1)

        def take(kind: int) -> Ref:
            stage = ring.take(2 * step + kind, functools.partial(fetch, places[kind]))
            return stages.operand(block, stage, written)

        masked = functools.partial(block.masked, step, words=words, slot_axis=1)
        return add_page(so_far, queries, take, masked, block.scale), ahead

    def attend_lane(first: Array, last: Array, ahead: Ahead) -> tuple[Fold, Ahead]:
        return lax.fori_loop(first, last, add_step, (nothing(dim), ahead))

    def start() -> Fold:
        return nothing(dim).with_sinks(block.sink_logits, first_row, BY_ROW, spread)

    queries = load_queries(block.queries, first_row)
    ring.fill(lambda turn, stage: fetch(place_of(turn), turn, stage))
    fold = over_lanes(block, attend_lane, start, look_ahead(jnp.int32(0)), spread)
    own = first_row + tile_rows()
    if block.near is not None:
        part = registers.take_rows(block.near[0], jnp.minimum(own, count - 1), SUM)
        fold = fold.add((part, plgpu.load(block.near[1].at[rows], layout=BY_ROW, optimized=False)), spread)
    part, log_total = fold.part(spread, queries.dtype)
    registers.put_rows(block.part, jnp.where(own < count, own, -1), part, SUM)
    store_anyhow(block.log_total.at[rows], log_total)
