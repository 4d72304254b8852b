"""How a matmul is cut up. Only the segments change its bits, and they follow the weight and the device alone."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from specjax.kernels.device import device_profile
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.sm80.launch import shared_room
from specjax.kernels.sm90 import swizzled

TOKENS = 16  # of a matrix instruction
_BAND = 32  # the narrowest, in which each of four warps has the 8 outputs of a matrix instruction

_FEW_TOKENS = 64  # up to here, a matmul is bound by reading its weight
_WARPGROUPS = {"dense": 2, "quantized": 4}  # that an SM needs to keep up with its memory. Codes take more work
_MOST_SEGMENTS = 4
_MOST_RESIDENT = 4  # blocks on an SM
_DEEPEST = 256  # inputs of a step
_GOOD_STAGES = 3  # a step is made shallower to get this many
_WIDE_STAGES = 4  # for many tokens
_MOST_STAGES = 8
_WIDE_ROWS = 128  # of the weight, in a block for many tokens
_MOST_SUMS = 128 * 128  # that a warpgroup keeps in its registers
_ALIGNMENT = 1024  # of a buffer


class Plan(NamedTuple):
    segments: int  # equal runs of the inputs, whose sums are added in order
    workers: int  # warpgroups of a block: one for each segment, or one that takes them in turn
    tile: int  # tokens of a block
    band: int  # outputs of a block
    depth: int  # inputs of a step
    stages: int  # steps in a worker's ring


def segments_of(weight: Weight, halves: int) -> int:
    """A weight with few outputs has too few bands to keep the card busy, so several warpgroups share each."""
    rows, inputs = weight.shape
    wanted = _WARPGROUPS["quantized" if isinstance(weight, QuantizedMatrix) else "dense"] * device_profile().sms
    most = min(round(wanted / pl.cdiv(rows // halves, _BAND)), _MOST_SEGMENTS // halves)
    return max(count for count in range(1, max(most, 1) + 1) if inputs // _least_depth(weight) % count == 0)


def choose(tokens: int, weight: Weight, halves: int) -> Plan:
    """The first that fits."""
    plans = _for_few(tokens, weight, halves) if tokens <= _FEW_TOKENS else _for_many(weight, halves)
    return next(plan for plan, resident in plans if shared_bytes(plan, weight, halves) <= shared_room(resident))


def buffers(plan: Plan, weight: Weight, halves: int, dtype: Any) -> dict[str, Any]:
    """A block's shared memory. The workers' rings lie end to end."""
    slots = plan.workers * plan.stages
    stored = weight.codes if isinstance(weight, QuantizedMatrix) else weight
    words = plan.depth * stored.shape[1] // weight.shape[1]
    factors = []
    if isinstance(weight, QuantizedMatrix) and (groups := weight.scales.shape[0]) > 1:
        shape = (slots, halves, plan.depth * groups // weight.shape[1], plan.band)
        factors = [plgpu.SMEM(shape, each.dtype) for each in (weight.scales, weight.zeros) if each is not None]
    partials = (plan.workers - 1, halves, max(plan.tile, TOKENS), plan.band)
    return {
        "tokens": plgpu.SMEM((slots, plan.tile, plan.depth), dtype, transforms=swizzled(plan.depth)),
        "weights": plgpu.SMEM((slots, halves, plan.band, words), stored.dtype, transforms=swizzled(words)),
        "factors": factors,
        "partials": [plgpu.SMEM(partials, jnp.float32)] * (plan.workers > 1),
    }


def shared_bytes(plan: Plan, weight: Weight, halves: int) -> int:
    tokens, weights, factors, partials = buffers(plan, weight, halves, jnp.bfloat16).values()
    sizes = (math.prod(each.shape) * jnp.dtype(each.dtype).itemsize for each in (tokens, weights, *factors, *partials))
    return sum(size + -size % _ALIGNMENT for size in sizes)


def _for_few(tokens: int, weight: Weight, halves: int) -> Iterator[tuple[Plan, int]]:
    """Plans from the best on, each with the blocks that should share an SM. If it can be, all blocks run at once."""
    rows, inputs = weight.shape
    segments = segments_of(weight, halves)
    sms = device_profile().sms
    # Every block reads all the tokens, so a weight with outputs to spare has wider bands.
    band = _BAND * (2 if rows // halves >= 2 * _BAND * _MOST_RESIDENT * sms else 1)
    depths = [depth for depth in (256, 128, 64) if _least_depth(weight) <= depth <= _DEEPEST]
    depths = [depth for depth in depths if inputs // segments % depth == 0]
    for tile in [TOKENS // 2] if tokens <= TOKENS // 2 else range(tokens + -tokens % TOKENS, 0, -TOKENS):
        blocks = pl.cdiv(rows // halves, band) * pl.cdiv(tokens, tile)
        for resident in range(min(pl.cdiv(blocks, sms), _MOST_RESIDENT), 0, -1):
            for depth in depths:
                most = min(_MOST_STAGES, inputs // segments // depth + 1)
                is_unpacking = isinstance(weight, QuantizedMatrix) and tile < TOKENS  # so bound by its instructions
                fewest = 2 if depth == depths[-1] or is_unpacking else _GOOD_STAGES
                for stages in range(most, fewest - 1, -1):
                    yield Plan(segments, segments, tile, band, depth, stages), resident


def _for_many(weight: Weight, halves: int) -> Iterator[tuple[Plan, int]]:
    segments = segments_of(weight, halves)
    band = min(_WIDE_ROWS // halves, 1 << (weight.shape[0] // halves).bit_length() - 1)
    # The sum of the earlier segments takes as many registers again, and so do codes on their way to floats.
    crowded = segments > 1 or isinstance(weight, QuantizedMatrix)
    tile = _MOST_SUMS // _WIDE_ROWS // (1 + crowded)
    for resident in (2, 1):
        for stages in range(_WIDE_STAGES, 1, -1):
            yield Plan(segments, 1, tile, band, _least_depth(weight), stages), resident


def _least_depth(weight: Weight) -> int:
    return weight.span if isinstance(weight, QuantizedMatrix) else 64
