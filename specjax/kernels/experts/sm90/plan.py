"""How the grouped matmul is shared among the SMs, and what it keeps in shared memory. None of it changes a bit."""

import math
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.kernels.device import device_profile
from specjax.kernels.experts.parts import Pairing, Projection
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.sm90 import ROWS, SWIZZLED, Ref, swizzled

_RESERVED_BYTES = 1024  # of an SM's shared memory, which CUDA takes for each block
_SPARE_BYTES = 1024  # for barriers
_DEEPEST = 384
_LEAST_STAGES = 3
_MOST_STAGES = 6  # more only lengthens the queue at the memory
_SKEW = 8  # columns that put each token's row of the product in other banks


class Plan(NamedTuple):
    pieces: int  # runs of 64 rows in a band of the weight
    depth: int  # inputs of a step
    stages: int  # steps in flight
    blocks: int  # that the card holds at once


class Buffers(NamedTuple):
    words: Ref  # [stages, pieces, ROWS, words of a step]
    tokens: Ref  # [stages, M in eights, depth]
    scales: Ref | None  # [stages, pieces, groups of a step, ROWS], unless a row has only one
    zeros: Ref | None
    product: Ref  # [some of the tokens, pieces * ROWS + _SKEW]


def choose(tiles: int, height: int, projection: Projection, pairing: Pairing, dtype: DTypeLike) -> Plan:
    """For at most this many tiles."""
    weight = projection.weight
    inputs = weight.shape[1]
    device = device_profile()
    # A band reads its tile of tokens, which a tall tile makes dear.
    pieces = 2 if pairing == "halves" or (height > 16 and projection.outputs > ROWS) else 1
    bands = tiles * pl.cdiv(projection.outputs, pieces * ROWS)
    # A block has one warpgroup. It takes several to hide each other's waits, and three to keep converting codes.
    most = 3 if isinstance(weight, QuantizedMatrix) and height <= 32 else 2
    resident = min(pl.cdiv(bands, device.sms), most)
    room = (device.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES - _SPARE_BYTES

    granule = math.lcm(weight.span, group_size(weight) or 1) if isinstance(weight, QuantizedMatrix) else 64
    plans = [
        Plan(pieces, depth, stages, resident * device.sms)
        for depth in range(granule, _DEEPEST + 1, granule)
        for stages in range(1, _MOST_STAGES + 1)
        if inputs % depth == 0
    ]
    fitting = [plan for plan in plans if _bytes(buffers(plan, height, weight, dtype)) <= room]
    return max(fitting, key=lambda plan: (min(plan.stages, _LEAST_STAGES), plan.depth, plan.stages))


def group_size(weight: Any) -> int | None:
    """The inputs that share a scale. None unless a row has several."""
    if not isinstance(weight, QuantizedMatrix) or weight.scales.shape[0] == 1:
        return None
    return weight.shape[1] // weight.scales.shape[0]


def buffers(plan: Plan, height: int, weight: Weight, dtype: DTypeLike) -> Buffers:
    pieces, depth, stages, _ = plan
    height += -height % 8
    words = plgpu.SMEM((stages, pieces, ROWS, depth), dtype, transforms=SWIZZLED)
    scales = zeros = None
    if isinstance(weight, QuantizedMatrix):
        width = depth * weight.bits // 16
        # A swizzled copy moves runs as long as the swizzle. Rather than short runs, take a conflict between two rows.
        transforms = swizzled(width) if width % 32 == 0 else ()
        words = plgpu.SMEM((stages, pieces, ROWS, width), weight.codes.dtype, transforms=transforms)
        if group := group_size(weight):
            shape = (stages, pieces, depth // group, ROWS)
            scales = plgpu.SMEM(shape, weight.scales.dtype)
            zeros = None if weight.zeros is None else plgpu.SMEM(shape, weight.zeros.dtype)
    return Buffers(
        words=words,
        tokens=plgpu.SMEM((stages, height, depth), dtype, transforms=SWIZZLED),
        scales=scales,
        zeros=zeros,
        product=plgpu.SMEM((math.gcd(height, 16), pieces * ROWS + _SKEW), jnp.float32),
    )


def _bytes(buffers: Buffers) -> int:
    sizes = (math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize for buffer in buffers if buffer is not None)
    return sum(size + -size % 1024 for size in sizes)
