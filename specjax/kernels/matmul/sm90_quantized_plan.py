"""How the kernel for packed weights shares a product among the SMs, and what it keeps in shared memory."""

import math
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.device import device_profile
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.sm90 import ROWS, Ref, step_depth, swizzled

_RESERVED_KIB = 1  # of an SM's shared memory, which CUDA takes for each block
_BARRIERS_KIB = 1
_MAX_STAGES = 4
_MOST_IN_FLIGHT = 128 * 1024  # bytes of codes for an SM; more only lengthens the queue at the memory
_LONGEST_COPY = 256  # along one axis


class Plan(NamedTuple):
    blocks: int  # of a cluster, which takes one band of outputs
    threads: int  # warpgroups of a block
    depth: int  # inputs of a step
    stages: int  # steps that a warpgroup has in flight

    def groups(self, weight: QuantizedMatrix) -> int:
        """The most groups that one warpgroup meets."""
        inputs = weight.shape[1]
        steps = pl.cdiv(inputs // self.depth, self.blocks * self.threads)
        return pl.cdiv(steps * self.depth * weight.scales.shape[0], inputs)


class Buffers(NamedTuple):
    """Each has a first axis for the warpgroup. A gated product has two halves, and tokens come in eights."""

    words: Ref  # [stages, halves, ROWS, words of a step]
    fetched: Ref  # [stages, tokens, depth]; a lone token is not padded, which leaves room for more stages
    staged: Ref | None  # [tokens, depth], unless the tokens can be fetched straight into the layout of an operand
    factors: Ref | None  # [stages, depth] of the norm
    scales: Ref  # [halves, groups, ROWS]
    zeros: Ref | None
    bias: Ref | None  # [halves, ROWS]
    product: Ref  # [halves, tokens, ROWS]
    squares: Ref | None  # [ROWS], for the norm
    result: Ref  # [8, ROWS]


def choose(
    x: Float[Array, "T K"], weight: QuantizedMatrix, normed: bool, biased: bool, halves: int, dtype: DTypeLike
) -> Plan:
    """Of the plans that fit in shared memory, the one that best hides the wait for the next step."""
    tokens, inputs = x.shape
    device = device_profile()
    bands = pl.cdiv(weight.shape[0] // halves, ROWS)
    depth = step_depth(inputs, 256 if weight.bits == 4 or tokens <= 32 else 128)
    steps = inputs // depth
    step_bytes = halves * ROWS * depth * weight.bits // 8
    # A second block gives idle SMs work, or halves the scales that a block keeps. Larger clusters measured slower.
    blocks = 2 if steps > 4 and (2 * bands <= device.sms or halves * weight.scales.shape[0] > _LONGEST_COPY) else 1

    def fitting(resident: int) -> list[Plan]:
        # A byte of 4-bit codes takes twice the instructions, and so twice the warpgroups.
        wanted = 4 // resident if weight.bits == 4 else 4 // blocks if resident == 1 else 1
        plans = (
            Plan(blocks, threads, depth, stages)
            for threads in range(1, min(wanted, pl.cdiv(steps, blocks * _MAX_STAGES)) + 1)
            for stages in range(1, min(_MAX_STAGES, pl.cdiv(steps, blocks * threads)) + 1)
        )
        return [
            plan
            for plan in plans
            if plan.groups(weight) <= _LONGEST_COPY
            and resident * plan.threads * plan.stages * step_bytes <= _MOST_IN_FLIGHT
            and resident * _kib(buffers(plan, x, weight, normed, biased, halves, dtype))
            <= device.shared_bytes // 1024 + _RESERVED_KIB
        ]

    plans = (bands * blocks > device.sms and fitting(2)) or fitting(1)
    return max(plans, key=lambda plan: (plan.threads * min(plan.stages, 3), plan.threads, plan.stages))


def buffers(
    plan: Plan,
    x: Float[Array, "T K"],
    weight: QuantizedMatrix,
    normed: bool,
    biased: bool,
    halves: int,
    dtype: DTypeLike,
) -> Buffers:
    def each(dtype: DTypeLike, *shape: int, operand: bool = False) -> Any:
        return plgpu.SMEM((plan.threads, *shape), dtype, transforms=swizzled(shape[-1]) if operand else ())

    tokens, stages, depth = 8 * pl.cdiv(x.shape[0], 8), plan.stages, plan.depth
    direct = not normed and tokens == x.shape[0]
    groups = plan.groups(weight)
    return Buffers(
        words=each(weight.codes.dtype, stages, halves, ROWS, depth * weight.bits // 16, operand=True),
        fetched=each(x.dtype, stages, 1 if x.shape[0] == 1 else tokens, depth, operand=direct),
        staged=None if direct else each(x.dtype, tokens, depth, operand=True),
        factors=each(x.dtype, stages, depth) if normed else None,
        scales=each(weight.scales.dtype, halves, groups, ROWS),
        zeros=None if weight.zeros is None else each(weight.zeros.dtype, halves, groups, ROWS),
        bias=each(x.dtype, halves, ROWS) if biased else None,
        product=each(jnp.float32, halves, tokens, ROWS),
        squares=each(jnp.float32, ROWS) if normed else None,
        result=each(dtype, 8, ROWS),
    )


def _kib(buffers: Buffers) -> int:
    sizes = (math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize for buffer in buffers if buffer is not None)
    return _RESERVED_KIB + _BARRIERS_KIB + sum(pl.cdiv(size, 1024) for size in sizes)
