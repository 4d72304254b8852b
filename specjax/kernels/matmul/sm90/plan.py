"""How the kernel for quantized weights shares a matmul among the SMs, and what it keeps in shared memory."""

import math
from typing import Any, NamedTuple

import jax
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
_WARPGROUPS = {4: 4, 8: 2}  # of an SM, by the bits of a code


class Workers(NamedTuple):
    """The warpgroups that share a band's inputs. They fix the order of its sums, so they follow the weight alone."""

    blocks: int  # of a cluster, which takes one band of outputs
    threads: int  # warpgroups of a block
    granule: int  # a worker's share is a multiple of this many inputs

    def segments(self, inputs: int) -> tuple[int, ...]:
        """The first input of each worker, and the end."""
        count = self.blocks * self.threads
        return tuple(worker * (inputs // self.granule) // count * self.granule for worker in range(count + 1))

    def groups(self, weight: QuantizedMatrix) -> int:
        """The most groups that one worker meets."""
        inputs = weight.shape[1]
        granules = pl.cdiv(inputs // self.granule, self.blocks * self.threads)
        return pl.cdiv(granules * self.granule * weight.scales.shape[0], inputs)


class Plan(NamedTuple):
    workers: Workers
    depth: int  # inputs of a step
    stages: int  # steps that a warpgroup has in flight


class Buffers(NamedTuple):
    """Each has a first axis for the warpgroup. A gated product has two halves, and tokens come in eights."""

    words: Ref  # [stages, halves, ROWS, words of a step]
    fetched: Ref  # [stages, tokens, depth]; a lone token is not padded, which leaves room for more stages
    staged: Ref | None  # [tokens, depth], unless the tokens can be fetched straight into the layout of an operand
    norm_weights: Ref | None  # [stages, depth]
    scales: Ref  # [halves, groups, ROWS]
    zeros: Ref | None
    bias: Ref | None  # [halves, ROWS]
    product: Ref  # [halves, tokens, ROWS]
    squares: Ref | None  # [ROWS], for the norm
    result: Ref  # [8, ROWS]


def workers(weight: QuantizedMatrix, halves: int) -> Workers:
    """Those that best hide the wait for the next step when there is one token."""
    inputs = weight.shape[1]
    token = jax.ShapeDtypeStruct((1, inputs), jnp.bfloat16)
    sms = device_profile().sms
    bands = pl.cdiv(weight.shape[0] // halves, ROWS)
    granule = step_depth(inputs, 256)
    steps = inputs // granule
    # A second block gives idle SMs work, or halves the scales that a block keeps. Larger clusters measured slower.
    blocks = 2 if steps > 4 and (2 * bands <= sms or halves * weight.scales.shape[0] > _LONGEST_COPY) else 1

    def fitting(resident: int) -> list[Plan]:
        # A byte of 4-bit codes takes twice the instructions, and so twice the warpgroups.
        wanted = _WARPGROUPS[weight.bits] // resident
        counts = range(1, min(wanted, pl.cdiv(steps, blocks * _MAX_STAGES)) + 1)
        candidates = [Workers(blocks, threads, granule) for threads in counts]
        return [
            plan
            for each in candidates
            if each.groups(weight) <= _LONGEST_COPY
            for plan in _fitting(each, granule, resident, token, weight, True, True, halves, jnp.float32)
        ]

    def merit(plan: Plan) -> tuple[int, int]:
        return plan.workers.threads * min(plan.stages, 3), plan.workers.threads

    return max((bands * blocks > sms and fitting(2)) or fitting(1), key=merit).workers


def choose(
    x: Float[Array, "T K"], weight: QuantizedMatrix, normed: bool, biased: bool, halves: int, dtype: DTypeLike
) -> Plan | None:
    """Of the plans that fit in shared memory, the one with the most in flight. None for too many tokens."""
    chosen = workers(weight, halves)
    depths = {chosen.granule, step_depth(weight.shape[1], 128)}
    is_crowded = pl.cdiv(weight.shape[0] // halves, ROWS) * chosen.blocks > device_profile().sms
    for resident in (2, 1) if is_crowded else (1,):
        options = x, weight, normed, biased, halves, dtype
        plans = [plan for depth in depths for plan in _fitting(chosen, depth, resident, *options)]
        if any(plan.stages > 1 for plan in plans) or (plans and resident == 1):
            return max(plans, key=lambda plan: (plan.stages > 1, plan.depth * plan.stages, plan.depth))
    return None


def _fitting(
    chosen: Workers,
    depth: int,
    resident: int,
    x: Any,
    weight: QuantizedMatrix,
    normed: bool,
    biased: bool,
    halves: int,
    dtype: DTypeLike,
) -> list[Plan]:
    """With this many blocks to an SM."""
    steps = pl.cdiv(weight.shape[1] // depth, chosen.blocks * chosen.threads)
    step_bytes = halves * ROWS * depth * weight.bits // 8
    room = device_profile().shared_bytes // 1024 + _RESERVED_KIB
    return [
        plan
        for plan in (Plan(chosen, depth, stages) for stages in range(1, min(_MAX_STAGES, steps) + 1))
        if resident * chosen.threads * plan.stages * step_bytes <= _MOST_IN_FLIGHT
        and resident * _kib(buffers(plan, x, weight, normed, biased, halves, dtype)) <= room
    ]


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
        return plgpu.SMEM((plan.workers.threads, *shape), dtype, transforms=swizzled(shape[-1]) if operand else ())

    tokens, stages, depth = 8 * pl.cdiv(x.shape[0], 8), plan.stages, plan.depth
    direct = not normed and tokens == x.shape[0]
    groups = plan.workers.groups(weight)
    return Buffers(
        words=each(weight.codes.dtype, stages, halves, ROWS, depth * weight.bits // 16, operand=True),
        fetched=each(x.dtype, stages, 1 if x.shape[0] == 1 else tokens, depth, operand=direct),
        staged=None if direct else each(x.dtype, tokens, depth, operand=True),
        norm_weights=each(x.dtype, stages, depth) if normed else None,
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
