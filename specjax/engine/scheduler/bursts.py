"""Runs bursts of the device loop one ahead: the next is queued before the host reads the last one's report."""

import dataclasses
import itertools
import time
from collections.abc import Sequence

import jax

from specjax.decode.paused import RECORDED_WIDTH
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.token_log import TREE_DRAFTS
from specjax.engine.executor.compiler import Program
from specjax.engine.executor.programs import most_rounds
from specjax.engine.executor.runner import Runner
from specjax.engine.executor.transfer import Report
from specjax.engine.scheduler.adaptive_controller import AdaptiveController
from specjax.engine.scheduler.sequence import RunningSequence

# A burst lasts about this long. The short one is for when somebody waits for a token or for a slot. It still has
# to cover queueing the next, which takes a GPU's host over 10 ms whenever the graph's buffers have moved.
_LONG_SECONDS, _SHORT_SECONDS = 0.2, 0.04
_LARGE_BUCKET = 16


@dataclasses.dataclass
class Plan:
    controller: AdaptiveController
    bucket: int
    level: int
    rounds: int
    run: int  # the most tokens that a round adds to a row


@dataclasses.dataclass
class InFlightBurst:
    """A burst that has been queued. Its arrays are on the host once it has been waited for."""

    sequences: Sequence[RunningSequence]
    plan: Plan
    report: Report
    logprobs: Logprobs | None
    began: float = 0
    setup_seconds: float = 0


class Bursts:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._levels = runner.levels
        self._controllers: dict[tuple[int, tuple[int, ...]], AdaptiveController] = {}
        self._compiled: set[tuple[AdaptiveController, int]] = set()
        self.in_flight: InFlightBurst | None = None
        self._buckets = runner.levels.buckets
        self._compiling_since: float | None = None

    @property
    def most_rows(self) -> int:
        """That the programs which are ready can run."""
        ready = itertools.takewhile(lambda bucket: self._ready(bucket, self._levels.choices(bucket)), self._buckets)
        return max(ready, default=self._buckets[0])

    def compile_first(self, sequences: Sequence[RunningSequence]) -> None:
        """An engine's first burst compiles beside the prefill that comes before it."""
        if self._compiled or self._compiling_since:
            return
        if decoding := [sequence for sequence in sequences if sequence.request.length < sequence.request.limit]:
            plan = self.plan(decoding, hurried=False)
            self._compiling_since = time.perf_counter()
            self._runner.compile([Program("burst", plan.bucket, plan.level)])

    def plan(self, sequences: Sequence[RunningSequence], *, hurried: bool) -> Plan:
        bucket = self._levels.bucket(len(sequences))
        speculating = any(sequence.request.params.speculate for sequence in sequences)
        choices = self._levels.choices(bucket)
        wanted = choices if speculating else (self._levels.plain,)
        controller = self._controller(bucket, self._ready(bucket, wanted) or self._ready(bucket, choices) or wanted)
        trying = self.in_flight is not None and self.in_flight.plan.controller.is_trial(self.in_flight.plan.level)
        level, rounds = controller.choose(_SHORT_SECONDS if hurried or trying else _LONG_SECONDS, may_try=not trying)
        if self._levels.pauses(level) and self._runner.speculator.drafter.taps and bucket >= _LARGE_BUCKET:
            rounds += -rounds % RECORDED_WIDTH  # the drafter is fed whole chunks, and with many rows they are dear
        if any(
            sequence.request.streaming and not sequence.ahead and not sequence.request.output.tokens
            for sequence in sequences
        ):
            rounds = 1  # a reader is waiting for a first token
        depth = self._levels.depth(level)
        return Plan(controller, bucket, level, min(rounds, most_rounds(depth)), depth + 1)

    def is_compiled(self, plan: Plan) -> bool:
        return (plan.controller, plan.level) in self._compiled

    def prepare(self, controller: AdaptiveController, bucket: int, level: int) -> None:
        """Compile a burst, by running it for no rounds. Nothing may be in flight."""
        began = (not self._compiled and self._compiling_since) or time.perf_counter()
        jax.device_get(self._runner.burst((), bucket, level, 0))
        self._compiled.add((controller, level))
        controller.note_compiled(level, seconds=time.perf_counter() - began)

    def prepare_all(self, buckets: Sequence[int]) -> None:
        for bucket in buckets:
            for choices in (self._levels.choices(bucket), (self._levels.plain,)):
                for level in choices:
                    self.prepare(self._controller(bucket, choices), bucket, level)

    def launch(self, sequences: Sequence[RunningSequence], plan: Plan) -> InFlightBurst | None:
        """Queue a burst, and return the one before it, once that has ended."""
        queued = time.perf_counter()
        is_paused = self._levels.pauses(plan.level)
        waking = [sequence for sequence in sequences if sequence.drafter_paused and not is_paused]
        for sequence in waking:
            self._runner.catch_up(sequence.slot)
        for sequence in sequences:
            sequence.drafter_paused = is_paused and not self._runner.speculator.drafter.taps
            sequence.ahead += plan.rounds * plan.run
        slots = [sequence.slot for sequence in sequences]
        report, logprobs = self._runner.burst(slots, plan.bucket, plan.level, plan.rounds)
        scored = any(sequence.request.params.logprobs is not None for sequence in sequences)
        burst = InFlightBurst(sequences, plan, report, logprobs if scored else None)
        for array in jax.tree.leaves((burst.report, burst.logprobs)):
            array.copy_to_host_async()

        # Its clock starts when it is on the device, and all that was queued before it has ended.
        previous = self.wait()
        burst.began = time.perf_counter()
        burst.setup_seconds = 0 if previous else burst.began - queued
        if self._runner.last_chunk is not None:
            self._runner.last_chunk.block_until_ready()
            self._runner.last_chunk = None
            now = time.perf_counter()
            if waking:
                burst.setup_seconds += now - burst.began
            burst.began = now
        # If the host came too late to tell, it must not take the level for a fast one.
        if report.rows.is_ready():  # type: ignore[attr-defined]
            burst.began = queued
        self.in_flight = burst
        return previous

    def wait(self) -> InFlightBurst | None:
        """Wait for the burst in flight, if there is one."""
        burst, self.in_flight = self.in_flight, None
        if burst is None:
            return None
        burst.report, burst.logprobs = jax.device_get((burst.report, burst.logprobs))
        seconds = time.perf_counter() - burst.began
        plan = burst.plan
        for sequence in burst.sequences:
            sequence.ahead -= plan.rounds * plan.run

        # A row that ended on the way would make its level look slow.
        emitted = burst.report.rows[:, 1]
        firsts = burst.report.tokens[..., 1 + TREE_DRAFTS] >= 0  # the tokens that begin a round
        rounds = (firsts * (emitted[:, None] > range(firsts.shape[1]))).sum(axis=1)  # type: ignore[operator]
        if most := int(rounds.max()):
            tokens = most * float(emitted.sum() / rounds.sum())
            plan.controller.record(
                plan.level, rounds=most, tokens_per_row=tokens, seconds=seconds, setup_seconds=burst.setup_seconds
            )
        return burst

    def _ready(self, bucket: int, levels: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            level for level in levels if not self._runner.compiler.is_deferred(Program("burst", bucket, level))
        )

    def _controller(self, bucket: int, choices: tuple[int, ...]) -> AdaptiveController:
        if (bucket, choices) not in self._controllers:
            self._controllers[bucket, choices] = AdaptiveController(choices, bucket)
        return self._controllers[bucket, choices]
