"""A plain step as one kernel, from the projections to the normed output. Launches are most of what it would cost.

A block takes a head, with a warpgroup for each tile of its state. They share out the work before the recurrence, while
the state is on its way.
"""

from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.recurrent.sm90 import tile
from specjax.kernels.recurrent.sm90.lines import PARAMS, either, load_line
from specjax.kernels.recurrent.sm90.norm import load_norm
from specjax.kernels.recurrent.sm90.projections import Line, Projections
from specjax.kernels.recurrent.sm90.steps import Head, Steps, advanced
from specjax.kernels.recurrent.sm90.tile import COLUMNS
from specjax.kernels.recurrent.tokens import RecurrentSpec, RowSlots, Tokens
from specjax.kernels.sm90 import Ref, store_anyhow

_LARGEST_STATE = 128 * 128  # of a head, for a block's registers
_MOST_TILES = 4


def fits(spec: RecurrentSpec) -> bool:
    return spec.key_dim * spec.value_dim <= _LARGEST_STATE and spec.value_dim <= _MOST_TILES * COLUMNS


def step(tokens: Tokens, states: Ref, saved: Ref, layer: Int[Array, " 1"], rows: RowSlots) -> Float[Array, "B 1 H V"]:
    spec = tokens.spec
    warpgroups = spec.value_dim // COLUMNS
    group = spec.heads // spec.key_heads

    def kernel(tokens: Any, layer: Ref, rows: Any, out: Ref, *, steps: Steps, outputs: Ref, ready: Ref) -> None:
        row, head, warpgroup = (lax.axis_index(name) for name in ("row", "head", "warpgroup"))
        columns = pl.ds(warpgroup * COLUMNS, COLUMNS)
        projections = Projections(tokens, saved, layer, rows, row)
        own = states.at[layer[0], jnp.clip(rows.slots[row], 0, states.shape[1] - 1), head, warpgroup]
        loaded = tile.load_tile(own)
        normed = tokens.head_norm and load_norm(tokens.head_norm, (row, 0), head, spec.value_dim)
        skip = None if tokens.skip is None else tokens.skip[head].astype(jnp.float32)

        def keep_vectors(_: int, query: Line, key: Line, overlap: Array) -> None:
            steps.overlaps[0, 0] = overlap
            store_anyhow(steps.vectors.at[0, 0], query)
            store_anyhow(steps.vectors.at[0, 1], key)

        def keep_numbers(_: int, decays: Line, strengths: Line) -> None:
            store_anyhow(steps.decays.at[0], decays)
            store_anyhow(steps.strengths.at[0], strengths)

        values = [projections.value_channels(head * spec.value_dim, spec.value_dim)]
        jobs = [
            # Warpgroups would share the space for a sum, so only the first has any.
            lambda: projections.queries_and_keys(lax.div(head, group), keep_vectors),
            lambda: projections.convolve(values, lambda _, line: store_anyhow(steps.values.at[0], line)),
            lambda: projections.numbers(keep_numbers),
            lambda: _save(projections, values, head, group),
        ]
        for index, job in enumerate(jobs):
            pl.when(warpgroup == min(index, warpgroups - 1))(job)
        plgpu.barrier_arrive(ready.at[0])
        plgpu.barrier_wait(ready.at[0])

        state = either(projections.prefix > 0, loaded, 0)
        stepping = Head(head, 0, tokens.is_delta, skip)
        token = stepping.load(steps._replace(values=steps.values.at[:, columns]), 0)
        output, update = stepping.results(stepping.read(state, token), token)
        if normed is None:
            store_anyhow(out.at[row, 0, head, columns], output)
        else:
            store_anyhow(outputs.at[columns], output)
            plgpu.barrier_arrive(ready.at[1])
        state = advanced(state, token.decay, token.key, update)
        pl.when(projections.live > 0)(lambda: store_anyhow(own, state))  # a row that pads a batch has another's slot
        if normed is not None:
            plgpu.barrier_wait(ready.at[1])
            pl.when(warpgroup == 0)(lambda: store_anyhow(out.at[row, 0, head], normed(load_line(outputs))))

    dtype = jnp.float32 if tokens.head_norm is None else spec.dtype
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(rows.slots), 1, spec.heads, spec.value_dim), dtype),
        scratch_types={
            "steps": Steps.scratch((1,), spec.key_dim, spec.value_dim, spec.heads),
            "outputs": plgpu.SMEM((spec.value_dim,), jnp.float32),
            "ready": plgpu.Barrier(num_arrivals=warpgroups, num_barriers=1 if tokens.head_norm is None else 2),
        },
        grid=(len(rows.slots), spec.heads),
        grid_names=("row", "head"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name="recurrent_step",
        compiler_params=PARAMS,
    )(tokens, layer, rows)


def _save(projections: Projections, values: list[pl.Slice], head: Array, group: int) -> None:
    """The first of the heads that share a key head saves its inputs too."""
    projections.save(values)
    pl.when(lax.rem(head, group) == 0)(lambda: projections.save(projections.key_channels(lax.div(head, group))))
