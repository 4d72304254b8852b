"""Runs bursts of the device loop one ahead: the next is queued before the host reads the last one's report."""

import dataclasses
import itertools
import time
from collections.abc import Sequence

import jax
import numpy as np

from specjax.decode.paused import RECORDED_WIDTH
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.token_log import TREE_DRAFTS
from specjax.engine.executor.compiler import Program
from specjax.engine.executor.programs import most_rounds
from specjax.engine.executor.runner import Runner
from specjax.engine.executor.speculation_levels import NO_STOP_LOSS
from specjax.engine.executor.transfer import Report
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.adaptive_controller import Choice
from specjax.engine.scheduler.fairness import FairQueue
from specjax.engine.scheduler.round_costs import Timing
from specjax.engine.scheduler.sequence import RunningSequence
from specjax.engine.scheduler.speculation import Speculation
from specjax.kernels.device import device_profile

# A burst lasts about this long. The short one is for when somebody waits for a token or for a slot. It still has
# to cover queueing the next, which takes a GPU's host over 10 ms whenever the graph's buffers have moved.
_LONG_SECONDS, _SHORT_SECONDS = 0.2, 0.04
_LARGE_BUCKET = 16


def burst_seconds(*, hurried: bool) -> float:
    return _SHORT_SECONDS if hurried else _LONG_SECONDS


@dataclasses.dataclass
class Plan:
    bucket: int
    choice: Choice
    run: int  # the most tokens that a round adds to a row

    @property
    def program(self) -> Program:
        return Program("burst", self.bucket, self.choice.level)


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
        self._speculation = Speculation(runner)
        self.in_flight: InFlightBurst | None = None
        self._buckets = runner.levels.buckets
        self._compiling_since: float | None = None

    @property
    def most_rows(self) -> int:
        """That the programs which are ready can run."""
        startable = self._speculation.startable
        ready = itertools.takewhile(lambda bucket: startable(bucket, self._levels.choices(bucket)), self._buckets)
        return max(ready, default=self._buckets[0])

    def compile_first(self, sequences: Sequence[RunningSequence]) -> None:
        """An engine's first burst compiles beside the prefill that comes before it."""
        if self._speculation.prepared or self._compiling_since:
            return
        if decoding := [sequence for sequence in sequences if sequence.request.length < sequence.request.limit]:
            plan = self.plan(decoding, FairQueue(), hurried=False)
            self._compiling_since = time.perf_counter()
            self._runner.compile([plan.program])

    def plan(self, sequences: Sequence[RunningSequence], waiting: FairQueue[Request], *, hurried: bool) -> Plan:
        bucket = self._levels.bucket(len(sequences))
        requests = [sequence.request for sequence in sequences]
        in_flight = self.in_flight.plan.choice if self.in_flight else None
        choice = self._speculation.choose(requests, waiting, burst_seconds(hurried=hurried), in_flight)
        level = choice.level
        rounds = choice.rounds
        if self._levels.pauses(level) and self._runner.speculator.drafter.taps and bucket >= _LARGE_BUCKET:
            rounds += -rounds % RECORDED_WIDTH  # the drafter is fed whole chunks, and with many rows they are dear
        if any(
            sequence.request.streaming and not sequence.ahead and not sequence.request.output.tokens
            for sequence in sequences
        ):
            rounds = 1  # a reader is waiting for a first token
        depth = self._levels.depth(level)
        return Plan(bucket, dataclasses.replace(choice, rounds=min(rounds, most_rounds(depth))), depth + 1)

    def may_end(self, sequence: RunningSequence) -> bool:
        """Whether the burst in flight may well be its last. One that has a stop-loss is counted on for no drafts."""
        ahead = sequence.ahead
        if self.in_flight and self.in_flight.plan.choice.stop_loss != NO_STOP_LOSS:
            ahead //= self.in_flight.plan.run
        return ahead >= sequence.request.limit - sequence.request.length

    def is_compiled(self, plan: Plan) -> bool:
        return plan.program in self._speculation.prepared

    def prepare(self, program: Program) -> None:
        """Compile a burst, by running it for no rounds. Nothing may be in flight."""
        began = (not self._speculation.prepared and self._compiling_since) or time.perf_counter()
        jax.device_get(self._runner.burst((), program.rows, program.size, 0))
        self._speculation.note_prepared(program, time.perf_counter() - began)

    def prepare_all(self, buckets: Sequence[int]) -> None:
        for bucket in buckets:
            for level in {*self._levels.choices(bucket), self._levels.plain}:
                self.prepare(Program("burst", bucket, level))

    def launch(self, sequences: Sequence[RunningSequence], plan: Plan) -> InFlightBurst | None:
        """Queue a burst, and return the one before it, once that has ended."""
        queued = time.perf_counter()
        choice = plan.choice
        is_paused = self._levels.pauses(choice.level)
        waking = [sequence for sequence in sequences if sequence.drafter_paused and not is_paused]
        for sequence in waking:
            self._runner.catch_up(sequence.slot)
        for sequence in sequences:
            sequence.drafter_paused = is_paused and not self._runner.speculator.drafter.taps
            sequence.ahead += choice.rounds * plan.run
        slots = [sequence.slot for sequence in sequences]
        report, logprobs = self._runner.burst(slots, plan.bucket, choice.level, choice.rounds, choice.stop_loss)
        scored = any(sequence.request.params.logprobs is not None for sequence in sequences)
        burst = InFlightBurst(sequences, plan, report, logprobs if scored else None)
        for array in jax.tree.leaves((burst.report, burst.logprobs)):
            array.copy_to_host_async()

        # Its clock starts when it is on the device, and all that was queued before it has ended. A CPU begins at once.
        previous = self.wait()
        burst.began = queued if previous is None and device_profile().is_cpu else time.perf_counter()
        burst.setup_seconds = 0 if previous else burst.began - queued
        last_chunk, self._runner.last_chunk = self._runner.last_chunk, None
        if last_chunk is not None and not last_chunk.is_ready():  # type: ignore[attr-defined]
            last_chunk.block_until_ready()
            now = time.perf_counter()
            if waking:
                burst.setup_seconds += now - burst.began
            burst.began = now
        # If the host came too late to tell, it must not take the level for a fast one.
        if report.rows.is_ready():  # type: ignore[attr-defined]
            burst.began = queued
            burst.setup_seconds = 0
        self.in_flight = burst
        return previous

    def wait(self) -> InFlightBurst | None:
        """Wait for the burst in flight, if there is one."""
        burst, self.in_flight = self.in_flight, None
        if burst is None:
            return None
        is_late = burst.report.rows.is_ready()  # type: ignore[attr-defined]
        burst.report, burst.logprobs = jax.device_get((burst.report, burst.logprobs))
        seconds = time.perf_counter() - burst.began
        plan = burst.plan
        for sequence in burst.sequences:
            sequence.ahead -= plan.choice.rounds * plan.run

        # A row that ended on the way would make its level look slow.
        emitted = burst.report.rows[:, 1]
        firsts = burst.report.tokens[..., 1 + TREE_DRAFTS] >= 0  # the tokens that begin a round
        rounds = (firsts * (emitted[:, None] > range(firsts.shape[1]))).sum(axis=1)  # type: ignore[operator]
        if most := int(rounds.max()):
            tokens = most * float(emitted.sum() / rounds.sum())
            requests = [sequence.request for sequence in burst.sequences]
            self._speculation.record(requests, plan.choice, Timing(most, tokens, seconds, burst.setup_seconds, is_late))
            for request, entries, count in zip(requests, np.asarray(burst.report.tokens), emitted, strict=False):
                if not request.output.finish_reason:
                    self._speculation.observe(request, plan.bucket, plan.choice.level, entries[:count])
        return burst
