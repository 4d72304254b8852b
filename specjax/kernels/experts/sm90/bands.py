"""A block's loop over bands: some rows of one expert's matrix, times one tile of tokens.

The weight is the left operand, which a matrix instruction can take from registers, and the tokens are the narrow right
one. A sum takes a row's inputs in order, whatever the plan. The copies run ahead into the block's next band.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.experts.sm90.common import load, spread
from specjax.kernels.experts.sm90.plan import Buffers, Plan, group_size
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.sm90 import codes
from specjax.kernels.sm90 import BY_ROW, ROWS, Ref, store_anyhow

_MATRIX = plgpu.Layout.WGMMA

type Sums = list[Float[Array, "64 M"]]  # one for each piece of a band
type Band = tuple[Array | int, list[Array]]  # its tile of `x`, and the first row of each piece


def stage_barriers(plan: Plan, buffers: Buffers) -> Any:
    copies = 1 + (buffers.scales is not None) + (buffers.zeros is not None)
    return plgpu.Barrier(num_barriers=plan.stages, num_arrivals=1 + plan.pieces * copies)


@dataclasses.dataclass(frozen=True)
class Bands:
    x: Ref  # [tiles, M, K]
    weight: Any  # a reference, or a `QuantizedMatrix` of them
    bias: Ref | None
    buffers: Buffers
    ready: Ref

    def run(self, count: Array, locate: Callable[[Array], Band], finish: Callable[[Array, Sums], None]) -> None:
        """Both functions take the number of one of the block's `count` bands."""
        stages, height, depth = self.buffers.tokens.shape
        pieces = self.buffers.words.shape[1]
        steps = self.x.shape[2] // depth

        def fetch(index: Array) -> None:
            self._fetch(locate(lax.div(index, steps)), lax.rem(index, steps), lax.rem(index, stages))

        def multiply(turn: Array, zeros: Sequence[Array | None], *totals: Ref) -> Sums:
            @pl.loop(turn * steps, (turn + 1) * steps)
            def _(index: Array) -> None:
                stage = lax.rem(index, stages)
                plgpu.barrier_wait(self.ready.at[stage])
                for piece, total in enumerate(totals):
                    self._multiply(total, stage, piece, zeros[piece])
                plgpu.wgmma_wait(0)
                plgpu.commit_smem()
                pl.when(index + stages < count * steps)(lambda: fetch(index + stages))

            return [total[...] for total in totals]

        pl.loop(0, jnp.minimum(stages, count * steps))(fetch)

        @pl.loop(0, count)
        def _(turn: Array) -> None:
            _, rows = locate(turn)
            scales, zeros, biases = zip(*map(self._by_row, rows), strict=True)
            totals = [plgpu.ACC((ROWS, height), jnp.float32)] * pieces
            sums = pl.run_scoped(functools.partial(multiply, turn, zeros), *totals)
            finish(turn, list(map(self._finished, sums, scales, biases)))

    def stash(self, sums: Sums, first: int) -> None:
        """Put the sums of some tokens, from this one on, into the rows of `buffers.product`."""
        product = self.buffers.product
        for piece, y in enumerate(sums):
            transposed = plgpu.layout_cast(y[:, first : first + len(product)], plgpu.Layout.WGMMA_TRANSPOSED)
            store_anyhow(product.at[:, pl.ds(piece * ROWS, ROWS)].transpose((1, 0)), transposed)

    def _fetch(self, band: Band, step: Array, stage: Array) -> None:
        tile, starts = band
        words, tokens, scales, zeros, _ = self.buffers
        ready = self.ready.at[stage]
        source: Ref = self.weight.codes if isinstance(self.weight, QuantizedMatrix) else self.weight
        width = words.shape[-1]
        for piece, start in enumerate(starts):
            rows = pl.ds(start, ROWS)
            plgpu.copy_gmem_to_smem(source.at[rows, pl.ds(step * width, width)], words.at[stage, piece], ready)
            if scales is not None:
                groups = pl.ds(step * scales.shape[2], scales.shape[2])
                plgpu.copy_gmem_to_smem(self.weight.scales.at[groups, rows], scales.at[stage, piece], ready)
            if zeros is not None:
                plgpu.copy_gmem_to_smem(self.weight.zeros.at[groups, rows], zeros.at[stage, piece], ready)
        _, height, depth = tokens.shape
        # A lone token's tile is filled up with zeros. A slice may pass the end only if its start is not static.
        source = self.x.at[tile, pl.ds(step * 0, height), pl.ds(step * depth, depth)]
        plgpu.copy_gmem_to_smem(source, tokens.at[stage], ready)

    def _by_row(self, start: Array) -> list[Array | None]:
        """The scales and zeros of whole rows, and the biases. They are asked for early, as each is a trip to memory."""
        vectors = [None, None, self.bias]
        if isinstance(self.weight, QuantizedMatrix) and self.buffers.scales is None:
            vectors[:2] = [None if each is None else each.at[0] for each in (self.weight.scales, self.weight.zeros)]
        return [None if vector is None else load(vector.at[pl.ds(start, ROWS)], BY_ROW) for vector in vectors]

    def _multiply(self, total: Ref, stage: Array, piece: int, row_zeros: Array | None) -> None:
        left, right = self.buffers.words.at[stage, piece], self.buffers.tokens.at[stage]
        if not isinstance(self.weight, QuantizedMatrix):
            plgpu.wgmma(total, left, right.transpose((1, 0)))
            return
        span = self.weight.span
        size = span * self.weight.bits // 16
        words = load(left, _MATRIX)
        for nth in range(right.shape[1] // span):
            values = self._values(words[:, nth * size : (nth + 1) * size], stage, piece, nth * span, row_zeros)
            plgpu.wgmma(total, values, right.at[:, pl.ds(nth * span, span)].transpose((1, 0)))
            plgpu.wgmma_wait(1)

    def _values(
        self, words: Array, stage: Array, piece: int, column: int, zeros: Array | None
    ) -> Float[Array, "64 span"]:
        """Of the span that starts at this column of a step."""
        kind, dtype = self.weight.kind, self.x.dtype
        group = group_size(self.weight)
        decoded = codes.decode(words, kind, dtype)
        size = min(group or self.weight.span, self.weight.span)
        runs = []
        for start in range(0, self.weight.span, size):
            run = decoded[:, start : start + size]
            at = (stage, piece, (column + start) // (group or 1))
            if self.buffers.zeros is not None:
                zeros = load(self.buffers.zeros.at[at], BY_ROW)
            if zeros is not None:
                run -= spread(codes.biased(zeros, dtype), run.shape, 0, _MATRIX)
            if self.buffers.scales is not None:
                scales = codes.decode_scales(load(self.buffers.scales.at[at], BY_ROW), kind, dtype)
                run *= spread(scales, run.shape, 0, _MATRIX)
            runs.append(run)
        return jnp.concatenate(runs, axis=1)

    def _finished(self, y: Float[Array, "64 M"], scales: Array | None, biases: Array | None) -> Float[Array, "64 M"]:
        if isinstance(self.weight, QuantizedMatrix):
            y *= codes.sum_factor(self.weight.kind, self.x.dtype)
        if scales is not None:
            y *= spread(scales.astype(jnp.float32), y.shape, 0, _MATRIX)
        return y if biases is None else y + spread(biases.astype(jnp.float32), y.shape, 0, _MATRIX)
