"""The kernel before the scan, which makes the steps of all tokens side by side.

A block takes a run of one row's tokens, and one of three jobs: a key head's queries and keys, some of the values, or
the numbers that each head has.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.kernels.recurrent.choice import LONGEST_WINDOW
from specjax.kernels.recurrent.sm90.lines import PARAMS
from specjax.kernels.recurrent.sm90.projections import Line, Projections
from specjax.kernels.recurrent.tokens import RowSlots, Tokens
from specjax.kernels.sm90 import Ref, store_anyhow

# In the last axis but one of `Prepared.numbers`. An overlap is a key head's query times its key.
DECAYS, STRENGTHS, OVERLAPS = range(3)

_MOST_VALUES = 256  # of one token, in a block


class Prepared(NamedTuple):
    """All in float32. A kernel has references in place of the arrays."""

    vectors: Any  # [B, Q, G, 2, K]: a query and a key
    values: Any  # [B, Q, H * V]
    numbers: Any  # [B, Q, 3, H]


class Record(NamedTuple):
    """References to what a commit needs, for all layers."""

    inputs: Ref  # [layers, B, Q, C]
    keys: Ref  # [layers, B, Q, G, K]
    values: Ref  # [layers, B, Q, H, V]
    decays: Ref  # [layers, B, Q, H]


def prepare(
    tokens: Tokens,
    saved: Any,
    layer: Int[Array, " 1"],
    rows: RowSlots,
    sources: Int[Array, "B Q W"] | None,
    record: Record | None,
    padded: int,
) -> Prepared:
    """With a `record`, the tokens go into that. Otherwise `saved` is a reference, and takes the latest of them."""
    spec = tokens.spec
    batch = len(rows.slots)
    # Only the first block of a chain reads the saved inputs, so it can write them too.
    run = 1 if record else min(padded, LONGEST_WINDOW)
    width = math.gcd(spec.heads * spec.value_dim, _MOST_VALUES)
    value_jobs = spec.heads * spec.value_dim // width

    def kernel(tokens: Tokens, read_only: Ref, layer: Ref, rows: RowSlots, sources: Ref, *out: Ref) -> None:
        row, job = lax.axis_index("row"), lax.axis_index("job")
        first = lax.axis_index("run") * run
        own = first, None if run == 1 else jnp.minimum(first + run, padded)
        jobs = _Jobs(
            Projections(tokens, read_only if record else saved, layer, rows, row, own, sources),
            Prepared(*(ref.at[row] for ref in out)),
            record and Record(*(ref.at[layer[0], row] for ref in record)),
        )
        value_job = job - spec.key_heads
        pl.when(value_job < 0)(lambda: jobs.queries_and_keys(job))
        pl.when((value_job >= 0) & (value_job < value_jobs))(lambda: jobs.values(value_job * width, width))
        pl.when(value_job == value_jobs)(jobs.numbers)

    shapes = (spec.key_heads, 2, spec.key_dim), (spec.heads * spec.value_dim,), (3, spec.heads)
    results = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((batch, padded, *shape), jnp.float32) for shape in shapes],
        grid=(batch, pl.cdiv(padded, run), spec.key_heads + value_jobs + 1),
        grid_names=("row", "run", "job"),
        kernel_name="recurrent_prepare",
        compiler_params=PARAMS,
    )(tokens.replace(skip=None, head_norm=None), saved if record else None, layer, rows, sources)
    return Prepared(*results)


class _Jobs(NamedTuple):
    projections: Projections
    out: Prepared
    record: Record | None

    def queries_and_keys(self, head: Array) -> None:
        def finish(token: Array, query: Line, key: Line, overlap: Array) -> None:
            self.out.numbers[token, OVERLAPS, head] = overlap
            store_anyhow(self.out.vectors.at[token, head, 0], query)
            store_anyhow(self.out.vectors.at[token, head, 1], key)
            if self.record:
                store_anyhow(self.record.keys.at[token, head], key)

        self.projections.queries_and_keys(head, finish)
        self._keep(self.projections.key_channels(head))

    def values(self, start: Array, size: int) -> None:
        def finish(token: Array, values: Line) -> None:
            store_anyhow(self.out.values.at[token, pl.ds(start, size)], values)

        parts = [self.projections.value_channels(start, size)]
        self.projections.convolve(parts, finish)
        self._keep(parts)

    def numbers(self) -> None:
        def finish(token: Array, decays: Line, strengths: Line) -> None:
            store_anyhow(self.out.numbers.at[token, DECAYS], decays)
            store_anyhow(self.out.numbers.at[token, STRENGTHS], strengths)
            if self.record:
                store_anyhow(self.record.decays.at[token], decays)

        self.projections.numbers(finish)

    def _keep(self, parts: list[pl.Slice]) -> None:
        token = self.projections.first
        if not self.record:
            pl.when(token == 0)(lambda: self.projections.save(parts))
            return
        for part, x in [(part, self.projections.inputs(token, part)) for part in parts]:
            store_anyhow(self.record.inputs.at[token, part], x)
