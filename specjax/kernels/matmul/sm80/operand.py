"""A step's tokens and its part of the weight, on their way to the operands of a matrix instruction."""

from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.sm80.plan import TOKENS
from specjax.kernels.matmul.sm90 import codes
from specjax.kernels.sm80 import copies
from specjax.kernels.sm90 import Ref

# Each warp has every token, and outputs of its own. So no code is turned into a float twice.
_RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16, m_warps=1)
_LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16, m_warps=1)
_HALF_LEFT = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 8), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-3, -2), vector_dim=-1
)


def load_tokens(tokens: Ref, index: int) -> Float[Array, "16 depth"]:
    """These 16 of a tile. A tile of 8 takes half the shared memory, and half the time to read it."""
    if tokens.shape[0] < TOKENS:
        return above_zeros(plgpu.load(tokens, layout=_HALF_LEFT))
    return plgpu.load(tokens.at[pl.ds(index * TOKENS, TOKENS)], layout=_LEFT)


def above_zeros(x: Float[Array, "8 depth"]) -> Float[Array, "16 depth"]:
    """In a left operand, a thread's registers take turns between the upper 8 rows and the lower."""
    shape = (TOKENS, x.shape[1])

    @plgpu.inline_mgpu(arg_types=(_HALF_LEFT,), return_type=plgpu.ShapeDtypeStruct(shape, x.dtype, _LEFT))
    def pad(_: Any, upper: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        whole = mgpu.FragmentedArray.splat(mgpu.c(0, upper.mlir_dtype), shape, _LEFT.to_mgpu())
        registers = whole.registers.copy()
        registers.flat[::2] = upper.registers.flat
        return mgpu.FragmentedArray(_registers=registers, _layout=whole.layout, _is_signed=None)

    return pad(x)


class Band(NamedTuple):
    """A block's rows of the weight, which are the right operand."""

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
        return by_output(zeros.at[0, pl.ds(first_row, self.words.shape[2])], _RIGHT)

    def load(
        self, slot: Int[Array, ""], half: int, row_zeros: Array | None, dtype: jnp.dtype
    ) -> Float[Array, "depth band"]:
        """The values of `QuantizedMatrix.operand`, so without a whole row's scale."""
        words = plgpu.load(self.words.at[slot, half].transpose((1, 0)), layout=_RIGHT)
        if not isinstance(self.weight, QuantizedMatrix):
            return words
        kind = self.weight.kind
        span = self.weight.span * self.weight.bits // 16
        spans = [words[start : start + span] for start in range(0, len(words), span)]
        values = jnp.concatenate([codes.decode(each, kind, dtype, layout=_RIGHT, axis=0) for each in spans])
        if not self.factors:
            return values if row_zeros is None else values - down(codes.biased(row_zeros, dtype), len(values))
        groups = self.factors[0].shape[2]
        size = len(values) // groups
        parts = []
        for group in range(groups):
            part = values[group * size : (group + 1) * size]
            scales, *zeros = (by_output(each.at[slot, half, group], _RIGHT) for each in self.factors)
            if zeros:
                part -= down(codes.biased(zeros[0], dtype), size)
            parts.append(part * down(codes.decode_scales(scales, kind, dtype), size))
        return jnp.concatenate(parts)


def by_output(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout.reduce(0), optimized=False)


def down(x: Float[Array, " band"], rows: int) -> Float[Array, "rows band"]:
    return lax.broadcast_in_dim(x, (rows, len(x)), [1])
