"""The stages of attention's ring. Each holds a page's keys or its values, so that heads of 256 fit."""

from typing import NamedTuple, Self

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Int, Int8

from specjax.kernels.matmul.sm90.codes import biased
from specjax.kernels.sm80 import copies
from specjax.kernels.sm80.launch import shared_room
from specjax.kernels.sm90 import SWIZZLED, Ref, across, swizzled
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.sm90.block import Block
from specjax.paged_attention.sm90.codes import RUNS

type Place = tuple[Int[Array, ""], Int[Array, ""]]  # a page, and how many of its slots are written

_RESIDENT = 2  # blocks on an SM, so that one multiplies while the other takes exponentials
_FEWEST_STAGES = 3
_MOST_STAGES = 6
_SCALE_BYTES = 1024  # of all stages


class FloatStages(NamedTuple):
    """For 16-bit pages, which are multiplied as they arrive."""

    buffers: Ref

    @classmethod
    def scratch(cls, dim: int, dtype: jnp.dtype) -> Self:
        stages = _stages(2 * PAGE_SIZE * dim, beside=0)
        return cls(plgpu.SMEM((stages, PAGE_SIZE, dim), dtype, transforms=SWIZZLED))

    def fetch(self, block: Block, place: Place, kind: Array, stage: Array) -> None:
        """Slots that are not written become zeros, since a weight of zero does not cancel a stale NaN."""
        page, written = place
        source = block.pool.data.at[block.layer, page, kind, block.kv_head]
        copies.start_copy(source, self.buffers.at[stage], count=written)

    def operand(self, block: Block, stage: Array, written: Array) -> Ref:
        return self.buffers.at[stage]


class CodeStages(NamedTuple):
    """For 8-bit pages. The warps widen a quarter of a stage each, into one more buffer."""

    buffers: Ref
    scales: Ref
    widened: Ref

    @classmethod
    def scratch(cls, dim: int, dtype: jnp.dtype) -> Self:
        stages = _stages(PAGE_SIZE * dim, beside=2 * PAGE_SIZE * dim + _SCALE_BYTES)
        return cls(
            plgpu.SMEM((stages, PAGE_SIZE, dim), jnp.int8, transforms=swizzled(dim, itemsize=1)),
            plgpu.SMEM((stages, 1, PAGE_SIZE), jnp.bfloat16),
            plgpu.SMEM((PAGE_SIZE, dim), dtype, transforms=SWIZZLED),
        )

    def fetch(self, block: Block, place: Place, kind: Array, stage: Array) -> None:
        page, _ = place
        copies.start_copy(block.pool.data.at[block.layer, page, kind, block.kv_head], self.buffers.at[stage])
        scales = block.pool.scales.at[block.layer, page, :, block.kv_head]
        copies.start_copy(scales, self.scales.at[stage], kind, plain=True)

    def operand(self, block: Block, stage: Array, written: Array) -> Ref:
        """Each code times its scale, rounded once. The ring's wait has ended all reads of the operand before."""
        by_slot = RUNS.reduce(1)
        values = _values(plgpu.load(self.buffers.at[stage], layout=RUNS), block.pool.code)
        scales = plgpu.load(self.scales.at[stage, 0], layout=by_slot, optimized=False)
        scales = jnp.where(plgpu.broadcasted_iota(jnp.int32, scales.shape, 0, layout=by_slot) < written, scales, 0)
        product = jnp.promote_types(self.widened.dtype, scales.dtype)  # float16's range is too small for a scale
        scaled = values.astype(product) * across(scales.astype(product), values.shape[1])
        self.widened[...] = scaled.astype(self.widened.dtype)
        copies.wait_for_warpgroup()
        return self.widened


def _values(codes: Int8[Array, "page_size D"], code: jnp.dtype) -> BFloat16[Array, "page_size D"]:
    """Pallas converts both types with Hopper's instructions, so their bits are moved. Every byte reads as a number."""
    words = codes.astype(jnp.int16)
    if code == jnp.int8:
        rest, sign = (biased(words & mask, jnp.bfloat16) for mask in (0x7F, 0x80))
        return rest - sign
    narrow, wide = jnp.finfo(code), jnp.finfo(jnp.bfloat16)
    place = wide.nmant - narrow.nmant
    bits = words * (1 << place) & (-0x8000 | 0x7F << place)
    return lax.bitcast_convert_type(bits, jnp.bfloat16) * 2.0 ** (narrow.minexp - wide.minexp)


def _stages(stage_bytes: int, beside: int) -> int:
    return min(max((shared_room(_RESIDENT) - beside) // stage_bytes, _FEWEST_STAGES), _MOST_STAGES)
