"""Runs bursts of the device loop one ahead: the next is queued before the host reads the last one's report."""

import dataclasses
import time
from collections.abc import Sequence

import jax

from specjax.decode.paused import RECORDED_WIDTH
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.token_log import TREE_DRAFTS
from specjax.engine.executor.programs import Report, most_rounds
from specjax.engine.executor.runner import Runner
from specjax.engine.scheduler.adaptive_controller import Pacer
from specjax.engine.scheduler.kv_cache_manager import Seat

# A burst lasts about this long. The short one is for when somebody waits for a token or for a slot. It still has
# to cover queueing the next, which takes a GPU's host over 10 ms whenever the graph's buffers have moved.
_LONG_SECONDS, _SHORT_SECONDS = 0.2, 0.04
_LARGE_BUCKET = 16


@dataclasses.dataclass
class Plan:
    pacer: Pacer
    bucket: int
    gear: int
    rounds: int
    run: int  # the most tokens that a round adds to a row


@dataclasses.dataclass
class Flight:
    """A burst that has been queued. Its arrays are on the host once it has landed."""

    seats: Sequence[Seat]
    plan: Plan
    report: Report
    logprobs: Logprobs | None
    began: float = 0
    setup_seconds: float = 0


class Bursts:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._gears = runner, runner.gears
        self._pacers: dict[tuple[int, tuple[int, ...]], Pacer] = {}
        self._compiled: set[tuple[Pacer, int]] = set()
        self.flight: Flight | None = None

    def plan(self, seats: Sequence[Seat], *, hurried: bool) -> Plan:
        bucket, speculating = self._gears.bucket(len(seats)), any(seat.request.params.speculate for seat in seats)
        pacer = self._pacer(bucket, self._gears.choices(bucket) if speculating else (self._gears.plain,))
        trying = self.flight is not None and self.flight.plan.pacer.is_trial(self.flight.plan.gear)
        gear, rounds = pacer.choose(_SHORT_SECONDS if hurried or trying else _LONG_SECONDS, may_try=not trying)
        if self._gears.rests(gear) and self._runner.decoder.drafter.taps and bucket >= _LARGE_BUCKET:
            rounds += -rounds % RECORDED_WIDTH  # the drafter is fed whole chunks, and with many rows they are dear
        if any(seat.request.streaming and not seat.ahead and not seat.request.output.tokens for seat in seats):
            rounds = 1  # a reader is waiting for a first token
        depth = self._gears.depth(gear)
        return Plan(pacer, bucket, gear, min(rounds, most_rounds(depth)), depth + 1)

    def is_compiled(self, plan: Plan) -> bool:
        return (plan.pacer, plan.gear) in self._compiled

    def prepare(self, pacer: Pacer, bucket: int, gear: int) -> None:
        """Compile a burst, by running it for no rounds. Nothing may be in flight."""
        began = time.perf_counter()
        jax.device_get(self._runner.burst((), bucket, gear, 0))
        self._compiled.add((pacer, gear))
        pacer.note_compiled(gear, seconds=time.perf_counter() - began)

    def prepare_all(self, buckets: Sequence[int]) -> None:
        for bucket in buckets:
            for choices in (self._gears.choices(bucket), (self._gears.plain,)):
                for gear in choices:
                    self.prepare(self._pacer(bucket, choices), bucket, gear)

    def launch(self, seats: Sequence[Seat], plan: Plan) -> Flight | None:
        """Queue a burst, and return the one before it, landed."""
        resting, queued = self._gears.rests(plan.gear), time.perf_counter()
        waking = [seat for seat in seats if seat.rested and not resting]
        for seat in waking:
            self._runner.catch_up(seat.slot)
        for seat in seats:
            seat.rested = resting and not self._runner.decoder.drafter.taps
            seat.ahead += plan.rounds * plan.run
        slots = [seat.slot for seat in seats]
        report, logprobs = self._runner.burst(slots, plan.bucket, plan.gear, plan.rounds)
        scored = any(seat.request.params.logprobs is not None for seat in seats)
        flight = Flight(seats, plan, report, logprobs if scored else None)
        for array in jax.tree.leaves((flight.report, flight.logprobs)):
            array.copy_to_host_async()

        # Its clock starts when it is on the device, and all that was queued before it has ended.
        landed = self.land()
        flight.began = time.perf_counter()
        flight.setup_seconds = 0 if landed else flight.began - queued
        if self._runner.last_chunk is not None:
            self._runner.last_chunk.block_until_ready()
            self._runner.last_chunk, now = None, time.perf_counter()
            flight.began, flight.setup_seconds = now, flight.setup_seconds + (now - flight.began) * bool(waking)
        # If the host came too late to tell, it must not take the gear for a fast one.
        if report.rows.is_ready():  # type: ignore[attr-defined]
            flight.began = queued
        self.flight = flight
        return landed

    def land(self) -> Flight | None:
        """Wait for the burst in flight, if there is one."""
        flight, self.flight = self.flight, None
        if flight is None:
            return None
        flight.report, flight.logprobs = jax.device_get((flight.report, flight.logprobs))
        seconds, plan = time.perf_counter() - flight.began, flight.plan
        for seat in flight.seats:
            seat.ahead -= plan.rounds * plan.run

        # A row that ended on the way would make its gear look slow.
        emitted, firsts = flight.report.rows[:, 1], flight.report.tokens[..., 1 + TREE_DRAFTS] >= 0
        rounds = (firsts * (emitted[:, None] > range(firsts.shape[1]))).sum(axis=1)  # type: ignore[operator]
        if most := int(rounds.max()):
            tokens = most * float(emitted.sum() / rounds.sum())
            plan.pacer.record(
                plan.gear, rounds=most, tokens_per_row=tokens, seconds=seconds, setup_seconds=flight.setup_seconds
            )
        return flight

    def _pacer(self, bucket: int, choices: tuple[int, ...]) -> Pacer:
        if (bucket, choices) not in self._pacers:
            self._pacers[bucket, choices] = Pacer(choices, bucket)
        return self._pacers[bucket, choices]
