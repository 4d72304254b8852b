"""A step's part of a weight, on its way from global memory to the right operand of a matrix instruction."""

from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.sm90 import codes
from specjax.kernels.sm80 import copies
from specjax.kernels.sm90 import Ref

# Each warp has every token, and outputs of its own. So no code is turned into a float twice.
RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16, m_warps=1)


class Operand(NamedTuple):
    weight: Any  # a reference, or a `QuantizedMatrix` of references
    words: Ref  # by slot and half: floats or codes, `[band, words]`
    factors: list[Ref]  # by slot and half: the scales of the step's groups and any zeros, `[groups, band]`

    def fetch(self, step: Int[Array, ""], slot: Int[Array, ""], half: int, first_row: Int[Array, ""]) -> None:
        *_, band, words = self.words.shape
        stored = self.weight.codes if isinstance(self.weight, QuantizedMatrix) else self.weight
        copies.start_copy(stored.at[:, pl.ds(step * words, words)], self.words.at[slot, half], first_row)
        if self.factors:
            for source, target in zip((self.weight.scales, self.weight.zeros), self.factors, strict=False):
                first_group = step * target.shape[2]
                copies.start_copy(source.at[:, pl.ds(first_row, band)], target.at[slot, half], first_group, plain=True)

    def row_zeros(self, first_row: Int[Array, ""]) -> Array | None:
        """Of a band whose rows are one group each. Every step needs the same, so they stay in registers."""
        if self.factors or not isinstance(self.weight, QuantizedMatrix) or self.weight.zeros is None:
            return None
        zeros: Ref = self.weight.zeros
        return by_output(zeros.at[0, pl.ds(first_row, self.words.shape[2])], RIGHT)

    def load(
        self, slot: Int[Array, ""], half: int, row_zeros: Array | None, dtype: jnp.dtype
    ) -> Float[Array, "depth band"]:
        """The values of `QuantizedMatrix.operand`, so without a whole row's scale."""
        words = plgpu.load(self.words.at[slot, half].transpose((1, 0)), layout=RIGHT)
        if not isinstance(self.weight, QuantizedMatrix):
            return words
        kind = self.weight.kind
        span = self.weight.span * self.weight.bits // 16
        spans = [words[start : start + span] for start in range(0, len(words), span)]
        values = jnp.concatenate([codes.decode(each, kind, dtype, layout=RIGHT, axis=0) for each in spans])
        if not self.factors:
            return values if row_zeros is None else values - down(codes.biased(row_zeros, dtype), len(values))
        groups = self.factors[0].shape[2]
        size = len(values) // groups
        parts = []
        for group in range(groups):
            part = values[group * size : (group + 1) * size]
            scales, *zeros = (by_output(each.at[slot, half, group], RIGHT) for each in self.factors)
            if zeros:
                part -= down(codes.biased(zeros[0], dtype), size)
            parts.append(part * down(codes.decode_scales(scales, kind, dtype), size))
        return jnp.concatenate(parts)


def by_output(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout.reduce(0), optimized=False)


def down(x: Float[Array, " band"], rows: int) -> Float[Array, "rows band"]:
    return lax.broadcast_in_dim(x, (rows, len(x)), [1])
