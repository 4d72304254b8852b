"""The recurrence over several tokens. A block keeps one tile of a head's state, and steps it through a row's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.recurrent.sm90 import tile
from specjax.kernels.recurrent.sm90.lines import either
from specjax.kernels.recurrent.sm90.prepare import DECAYS, OVERLAPS, STRENGTHS, Prepared, Record
from specjax.kernels.recurrent.sm90.steps import Head, Step, Steps, advanced
from specjax.kernels.recurrent.sm90.tile import COLUMNS, Tile, Value
from specjax.kernels.recurrent.sm90.visits import ANCESTORS, NEXT, NODE, PATH, TAKEN
from specjax.kernels.recurrent.tokens import RowSlots, Tokens
from specjax.kernels.sm90 import COMPILER_PARAMS, Ref, store_anyhow

CHUNK = 32  # tokens of a long chain that come to shared memory at a time

_STAGES = 2
_UNROLL = 4  # tokens, so that one's loads and stores overlap the next one's arithmetic
_MOST_STAGED = 128 * 1024  # bytes of a tree's queries and keys; those of a larger one are read where they lie
# A barrier around every store would take a third of the time.
_PARAMS = COMPILER_PARAMS.replace(unsafe_no_auto_barriers=True)


def scan(
    tokens: Tokens,
    prepared: Prepared,
    states: Any,
    layer: Int[Array, " 1"],
    rows: RowSlots,
    visits: Int[Array, "B Q _"] | None,
    record: Record | None,
) -> Float[Array, "B Q H V"]:
    """With a `record`, each token's update goes into that. Otherwise `states` is a reference, and takes them in."""
    spec = tokens.spec
    batch, count, _ = prepared.values.shape
    scratch: dict[str, Any] = {}
    if visits is not None:
        scratch["updates"] = plgpu.SMEM((count, COLUMNS), jnp.float32)
        if count * 2 * spec.key_dim * 4 <= _MOST_STAGED:
            buffers = Steps.scratch((1, count), spec.key_dim, COLUMNS, 4), plgpu.SMEM(visits.shape[1:], jnp.int32)
            scratch["staging"] = *buffers, plgpu.Barrier(num_arrivals=len(Steps._fields) + 1)
    else:
        chunk = count if record else min(count, CHUNK)
        stages = min(count // chunk, _STAGES)
        ready = plgpu.Barrier(num_arrivals=len(Steps._fields), num_barriers=stages)
        scratch["staging"] = Steps.scratch((stages, chunk), spec.key_dim, COLUMNS, 4), ready

    def kernel(
        prepared: Prepared, skip: Ref, read_only: Ref, layer: Ref, rows: Any, visits: Ref, out: Ref, **scratch: Any
    ) -> None:
        block = _Block(tokens, prepared, skip, read_only if record else states, layer, rows, record, out)
        if visits is not None:
            block.tree(visits.at[block.row], **scratch)
            return
        state = block.chain(**scratch)
        if not record:  # a row that pads a batch has another's slot, and no tokens
            pl.when(block.live > 0)(lambda: store_anyhow(block.state, state))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, count, spec.heads, spec.value_dim), jnp.float32),
        scratch_types=scratch,
        grid=(batch, spec.heads, spec.value_dim // COLUMNS),
        grid_names=("row", "head", "columns"),
        kernel_name="recurrent_scan",
        compiler_params=_PARAMS,
    )(prepared, tokens.skip, states if record else None, layer, rows, visits)


class _Block:
    def __init__(
        self,
        tokens: Tokens,
        prepared: Prepared,
        skip: Ref | None,
        states: Ref,
        layer: Ref,
        rows: Any,
        record: Record | None,
        out: Ref,
    ) -> None:
        spec = tokens.spec
        row, head = lax.axis_index("row"), lax.axis_index("head")
        first = lax.axis_index("columns") * COLUMNS
        columns = pl.ds(first, COLUMNS)
        key_head = lax.div(head, spec.heads // spec.key_heads)
        self.row = row
        self.live = rows.live[row]
        self.resumes = rows.prefix[row] > 0
        self.state = states.at[
            layer[0], jnp.clip(rows.slots[row], 0, states.shape[1] - 1), head, lax.axis_index("columns")
        ]
        self.recorded = record and record.values.at[layer[0], row, :, head, columns]
        self.out = out.at[row, :, head, columns]
        # Numbers come for four heads, as a copy moves 16 bytes at least.
        self.head = Head(
            head & 3, key_head & 3, tokens.is_delta, None if skip is None else skip[head].astype(jnp.float32)
        )
        self.steps = Steps(
            prepared.vectors.at[row, :, key_head],
            prepared.values.at[row, :, pl.ds(head * spec.value_dim + first, COLUMNS)],
            prepared.numbers.at[row, :, DECAYS, pl.ds(lax.div(head, 4) * 4, 4)],
            prepared.numbers.at[row, :, STRENGTHS, pl.ds(lax.div(head, 4) * 4, 4)],
            prepared.numbers.at[row, :, OVERLAPS, pl.ds(lax.div(key_head, 4) * 4, 4)],
        )

    def chain(self, staging: tuple[Steps, Ref]) -> Tile:
        """The state after the live tokens."""
        buffers, ready = staging
        stages, size, _ = buffers.values.shape
        total = self.out.shape[0] // size
        chunks = 1 if total == 1 else lax.div(self.live + size - 1, size)
        unroll = size if size < 2 * _UNROLL else math.gcd(size, _UNROLL)

        def fetch(chunk: Array | int, stage: Array | int) -> None:
            _copy(self.steps.at(pl.ds(chunk * size, size)), buffers.at(stage), ready.at[stage])

        def refill(chunk: Array, stage: Array) -> None:
            plgpu.commit_smem()  # every warp has finished with the stage
            fetch(chunk, stage)

        def one_chunk(chunk: Array, state: Tile) -> Tile:
            stage = lax.rem(chunk, stages)
            plgpu.barrier_wait(ready.at[stage])

            def some_tokens(turn: Array, state: Tile) -> Tile:
                return self._take_in(state, buffers.at(stage), turn * unroll, unroll, chunk * size)

            state = lax.fori_loop(0, size // unroll, some_tokens, state)
            if total > stages:
                pl.when(chunk + stages < chunks)(lambda: refill(chunk + stages, stage))
            return state

        for stage in range(stages):
            pl.when(stage < chunks)(functools.partial(fetch, stage, stage))
        state = lax.fori_loop(0, chunks, one_chunk, either(self.resumes, tile.load_tile(self.state), 0))
        if total > 1:
            zeros = plgpu.layout_cast(jnp.zeros((size, COLUMNS), jnp.float32), tile.BY_LANE)
            pl.loop(chunks, total)(lambda chunk: store_anyhow(self.out.at[pl.ds(chunk * size, size)], zeros))
        return state

    def tree(self, visits: Ref, updates: Ref, staging: tuple[Steps, Ref, Ref] | None = None) -> None:
        steps = self.steps
        if staging is not None:
            buffers, staged_visits, ready = staging
            _copy([*steps, visits], [*buffers.at(0), staged_visits], ready)
            steps, visits = buffers.at(0), staged_visits
        state = either(self.resumes, tile.load_tile(self.state), 0)
        if staging is not None:
            plgpu.barrier_wait(ready)
        after_root = self._take_in(state, steps)
        count = visits.shape[0]

        def fields(index: Array | int) -> list[Array]:
            return [visits[jnp.minimum(index, count - 1), field] for field in (NODE, TAKEN, ANCESTORS, NEXT)]

        # What a visit needs is loaded in the one before, as nothing else could hide the wait for it.
        def visit(index: Array, carry: tuple[Tile, list[Array], Step]) -> tuple[Tile, list[Array], Step]:
            state, (node, taken, ancestors, upcoming), step = carry
            following = fields(index + 1)

            def take_in(level: Array, carry: tuple[Tile, Array]) -> tuple[Tile, Array]:
                state, ancestor = carry
                tile.meet_in_warp()
                own = self.head.load(steps, ancestor)
                state = advanced(state, own.decay, own.key, tile.load_value(updates.at[ancestor]))
                return state, visits[index, PATH + level + 1]

            def from_root() -> tuple[Tile, Array]:
                return take_in(taken, (after_root, upcoming))

            restarts = (taken == 0) & (ancestors > 0)
            caught = lax.cond(restarts, from_root, lambda: (state, upcoming))
            state, _ = lax.fori_loop(jnp.maximum(taken, 1), ancestors, take_in, caught)
            sums = self.head.read(state, step)
            next_step = self.head.load(steps, following[0])
            output, update = self.head.results(sums, step)
            store_anyhow(updates.at[node], update)
            self._store(node, output, update)
            return state, following, next_step

        first = fields(1)
        lax.fori_loop(1, count, visit, (after_root, first, self.head.load(steps, first[0])))

    def _take_in(self, state: Tile, steps: Steps, first: Any = 0, count: int = 1, offset: Any = 0) -> Tile:
        """Some tokens in a row, of steps that begin at `offset`. Stores come last, as no load may overtake one."""
        results = []
        loaded = [self.head.load(steps, first)]
        for index in range(1, count + 1):
            step = loaded[-1]
            sums = self.head.read(state, step)
            if index < count:
                loaded.append(self.head.load(steps, first + index))
            output, update = self.head.results(sums, step)
            state = advanced(state, step.decay, step.key, update)
            results.append((output, update))
        for index, result in enumerate(results):
            self._store(offset + first + index, *result)
        return state

    def _store(self, token: Array | int, output: Value, update: Value) -> None:
        store_anyhow(self.out.at[token], output)
        if self.recorded is not None:
            store_anyhow(self.recorded.at[token], update)


def _copy(sources: Sequence[Ref], targets: Sequence[Ref], barrier: Ref) -> None:
    for source, target in zip(sources, targets, strict=True):
        plgpu.copy_gmem_to_smem(source, target, barrier)
