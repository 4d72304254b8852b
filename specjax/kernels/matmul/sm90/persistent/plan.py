"""How a chain's work is dealt out to the blocks, and how a block's shared memory is divided."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specjax.kernels.device import device_profile
from specjax.kernels.matmul.link import COUNTER_WORDS, Link
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.sm90.plan import Workers, workers
from specjax.kernels.sm90 import ROWS

KIB = 1024
_SPARE_BYTES = 4 * KIB  # of shared memory, for barriers, small buffers and alignment
_WIDEST = 128  # outputs of a dense band, whose sums have to fit in registers
_MOST_SLOTS = 8
_BARRIERS = 32  # the most that one array of them can have
_DENSE_STAGE_KIB = 32, 24
_TOKEN_KIB = 32, 64  # for up to 16 tokens, and for more
_IN_FLIGHT = 2  # stages of 32 KiB keep the memory busy. More only delay the loads by which blocks wait for each other
_DEPTHS = 512, 384, 256, 192, 128, 64
_MOST_MAILED = 16_384  # inputs of a link


class Phase(NamedTuple):
    """The work of one link. A *team* of `workers` takes one band of outputs in each round."""

    workers: Workers
    band: int
    bands: int
    depth: int  # inputs of a step
    slots: int  # steps of tokens that a warpgroup has in flight


class Share(NamedTuple):
    """What one warpgroup does in one round."""

    band: Array
    is_active: Array
    worker: Array  # within its team
    first: Array  # step
    last: Array


class Plan(NamedTuple):
    phases: tuple[Phase, ...]
    blocks: int
    cluster: int  # blocks that can read each other's shared memory
    multipliers: int  # warpgroups of a block, beside the one that fetches weights
    stages: int  # of each multiplier's ring of weights. One holds a step of one half of a band
    stage_bytes: int
    token_bytes: int  # each multiplier's room for tokens
    is_single: bool = False  # whether one token goes through the mailbox
    in_flight: int | None = None  # the most stages that may be on their way at once

    @property
    def ring_bytes(self) -> int:
        """Of all blocks."""
        return self.blocks * self.multipliers * self.stages * self.stage_bytes

    def rounds(self, phase: Phase) -> int:
        blocks, threads, _ = phase.workers
        return pl.cdiv(phase.bands, self.blocks // blocks * (self.multipliers // threads))

    def share(self, phase: Phase, inputs: int, turn: Array | int, block: Array, multiplier: Array) -> Share:
        blocks, threads, granule = phase.workers
        teams = self.multipliers // threads
        team = lax.div(multiplier, threads)
        band = (turn * teams + team) * (self.blocks // blocks) + lax.div(block, blocks)
        is_active = (team < teams) & (band < phase.bands)
        worker = lax.rem(block, blocks) * threads + lax.rem(multiplier, threads)
        ends = [lax.div((worker + end) * (inputs // granule), blocks * threads) for end in range(2)]
        first, last = (end * (granule // phase.depth) for end in ends)
        return Share(band, is_active, worker, first, jnp.where(is_active, last, first))


def choose(tokens: int, links: Sequence[Link]) -> Plan | None:
    """None if shared memory is too small."""
    is_single = tokens == 1
    tokens += -tokens % 8
    normed = sum(pl.cdiv(2 * link.inputs, KIB) * KIB for link in links if link.norm is not None)
    room = device_profile().shared_bytes - _SPARE_BYTES - normed
    if isinstance(links[0].weight, QuantizedMatrix):
        depths = (256, 128) if tokens <= 16 else (128,)  # deep steps of many tokens leave the weights few stages
        plans = [_quantized(tokens, links, room, depth) for depth in depths]
        return next((plan for plan in plans if plan.stages >= 3), None)
    if is_single and _fits_the_mailbox(links):
        plans = [_single(links, size * KIB) for size in _DENSE_STAGE_KIB]
    else:
        plans = [_dense(tokens, links, room, size * KIB) for size in _DENSE_STAGE_KIB]
    fitting = [plan for plan in plans if plan.stages >= 3]
    return min(fitting, key=lambda plan: _steps(plan, links), default=None)


def _steps(plan: Plan, links: Sequence[Link]) -> int:
    pairs = zip(plan.phases, links, strict=True)
    return sum(plan.rounds(phase) * link.halves * link.inputs // phase.depth for phase, link in pairs)


def _fits_the_mailbox(links: Sequence[Link]) -> bool:
    """Each link must take one round, and whole bands, since those are stored with no check of the end."""
    is_small = all(link.inputs <= _MOST_MAILED and link.outputs <= _WIDEST * device_profile().sms for link in links)
    has_room = sum(link.outputs for link in links[:-1]) <= 2 * COUNTER_WORDS
    return is_small and has_room and all(link.outputs % _band(link) == 0 for link in links)


def _band(link: Link) -> int:
    """Of a 16-bit weight."""
    sms = device_profile().sms
    rounds = pl.cdiv(link.outputs, _WIDEST * sms)
    return 8 * pl.cdiv(link.outputs, 8 * sms * rounds)


def _depths(link: Link, stage_bytes: int) -> list[int]:
    """That a 16-bit weight's steps can have, the deepest first."""
    dividing = [depth for depth in _DEPTHS if link.inputs % depth == 0 and stage_bytes % (16 * depth) == 0]
    return [depth for depth in dividing if 2 * depth * _band(link) <= stage_bytes]


def _dense_phase(link: Link, depth: int, slots: int) -> Phase:
    return Phase(Workers(1, 1, depth), _band(link), pl.cdiv(link.outputs, _band(link)), depth, slots)


def _single(links: Sequence[Link], stage_bytes: int) -> Plan:
    device = device_profile()
    token_bytes = pl.cdiv(2 * max(link.inputs for link in links), KIB) * KIB
    phases = tuple(_dense_phase(link, _depths(link, stage_bytes)[0], 0) for link in links)
    stages = min((device.shared_bytes - _SPARE_BYTES - token_bytes) // stage_bytes, _BARRIERS)
    return Plan(phases, device.sms, 1, 1, stages, stage_bytes, token_bytes, is_single=True, in_flight=_IN_FLIGHT)


def _dense(tokens: int, links: Sequence[Link], room: int, stage_bytes: int) -> Plan:
    token_bytes = _TOKEN_KIB[tokens > 16] * KIB
    phases = []
    for link in links:
        depth = next(
            depth
            for depth in _depths(link, stage_bytes)
            if (link.norm is None or depth <= 256) and 2 * depth * tokens * 4 <= token_bytes
        )
        slots = min(token_bytes // (2 * depth * tokens), link.inputs // depth, _MOST_SLOTS)
        phases.append(_dense_phase(link, depth, slots))
    results = 2 * ROWS * max(phase.band for phase in phases)
    stages = min((room - token_bytes - results) // stage_bytes, _BARRIERS)
    return Plan(tuple(phases), device_profile().sms, 1, 1, stages, stage_bytes, token_bytes)


def _quantized(tokens: int, links: Sequence[Link], room: int, deepest: int) -> Plan:
    weights = [link.weight for link in links if isinstance(link.weight, QuantizedMatrix)]
    teams = [workers(weight, link.halves) for weight, link in zip(weights, links, strict=True)]
    multipliers = max(team.threads for team in teams)
    cluster = max(team.blocks for team in teams)
    # The tokens' room takes the products too, which are float32, and two for a gate.
    slots = max(2, _TOKEN_KIB[tokens > 16] * KIB // (multipliers * 2 * deepest * tokens))
    token_bytes = slots * 2 * deepest * tokens
    phases = []
    for link, team in zip(links, teams, strict=True):
        depth = math.gcd(team.granule, deepest)
        own_slots = min(token_bytes // (2 * depth * tokens), _BARRIERS // multipliers, _MOST_SLOTS)
        phases.append(Phase(team, ROWS, pl.cdiv(link.outputs, ROWS), depth, own_slots))
    stage_bytes = ROWS * deepest * weights[0].bits // 8
    scale_bytes = 2 * 2 * ROWS * max(groups_of_step(weight, deepest) for weight in weights) * is_grouped(weights[0])
    own_room = room // multipliers - token_bytes - 2 * KIB
    stages = min(own_room // (stage_bytes + scale_bytes), _BARRIERS // multipliers)
    blocks = device_profile().sms // cluster * cluster
    in_flight = _IN_FLIGHT if stage_bytes * multipliers >= 32 * KIB else None
    return Plan(tuple(phases), blocks, cluster, multipliers, stages, stage_bytes, token_bytes, in_flight=in_flight)


def is_grouped(weight: QuantizedMatrix) -> bool:
    """Whether its scales come with each step. A whole row's is applied after the sum."""
    return weight.scales.shape[0] > 1


def groups_of_step(weight: QuantizedMatrix, depth: int) -> int:
    return pl.cdiv(depth * weight.scales.shape[0], weight.shape[1])
