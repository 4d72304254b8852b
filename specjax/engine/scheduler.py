"""Which requests run when. They join and leave between bursts of the device loop."""

import collections
import contextlib
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import jax

from specjax.decode.rows import Status
from specjax.decode.state import Decoder, pages_per_row
from specjax.engine.pacer import Pacer
from specjax.engine.request import Request
from specjax.engine.runner import Report, Runner
from specjax.errors import GenerationError

# A burst is sized to last about this long: rarely enough to hide the host, often enough for a reader or for Ctrl-C.
_BURST_SECONDS, _STREAMING_BURST_SECONDS = 0.4, 0.1


class Scheduler:
    """It has no thread of its own. Whoever waits for a request calls `step`, which advances all of them."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._lock = threading.Lock()
        self._waiting = collections.deque[Request]()
        self._running: dict[int, Request] = {}  # by slot, oldest first
        self._tickets = itertools.count()
        self._pacers: dict[tuple[int, range], Pacer] = {}

    @contextlib.contextmanager
    def serving(self, requests: list[Request]) -> Iterator[None]:
        """Queue the requests, and cancel those that are unfinished when the block is left."""
        try:
            self._waiting.extend(requests)
            yield
        finally:
            for request in requests:
                request.cancelled = True
            # The garbage collector may close a stream in the middle of a step, and the next step then clears up.
            if not self._lock.locked():
                with self._exclusively():
                    self._retire()

    def step(self) -> None:
        with self._exclusively():
            self._retire()
            self._admit()
            if self._running:
                self._burst()
                self._retire()

    def warm_up(self, batch_sizes: Iterable[int]) -> None:
        with self._exclusively():
            if 0 in self._running:
                self._restart()
            self.runner.compile_prefill()
            for rows, gear in itertools.product(batch_sizes, range(self.runner.plain_gear + 1)):
                self._compile(self._pacer(rows, speculating=True), rows, gear)

    def swap(self, decoder: Decoder) -> None:
        """Use new weights. Requests under way keep their tokens, and cache them again."""
        with self._exclusively():
            self.runner.use(decoder)
            if self._running:
                self._restart()

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                # Ctrl-C may fall between donating the state and getting its successor.
                self._restart()
                raise

    def _restart(self) -> None:
        self.runner.reset()
        self._waiting.extendleft(request for request in reversed(self._running.values()) if request.outcome is None)
        self._running.clear()

    def _admit(self) -> None:
        """Start waiting requests in order, while their longest possible outputs would fit beside the others'."""
        capacity = self.runner.capacity
        idle = [slot for slot in reversed(range(capacity.max_num_seqs)) if slot not in self._running]
        while self._waiting and idle:
            request = self._waiting[0]
            if request.cancelled or request.length == request.limit:
                self._waiting.popleft().outcome = "cancelled" if request.cancelled else "length"
            elif self._pages([request, *self._running.values()]) <= capacity.pages:
                slot = idle.pop()
                self._running[slot] = self._waiting.popleft()
                self.runner.start(slot, request, next(self._tickets))
            else:
                break

    def _pages(self, requests: Iterable[Request]) -> int:
        return sum(pages_per_row(self.runner.decoder.drafter, request.limit) for request in requests)

    def _burst(self) -> None:
        runner, slots, requests = self.runner, list(self._running), list(self._running.values())
        pacer = self._pacer(len(slots), speculating=any(request.params.speculate for request in requests))
        gear, rounds = pacer.choose(_STREAMING_BURST_SECONDS if any(r.streaming for r in requests) else _BURST_SECONDS)
        if any(request.streaming and not request.output for request in requests):
            rounds = 1  # a reader is waiting for a first token
        self._compile(pacer, len(slots), gear)

        runner.wait()  # so that no prefill is timed as a round
        _, waking = _timed(runner.wake, slots, gear)
        report, seconds = _timed(runner.burst, slots, gear, rounds)
        rounds, tokens = max(int(report.counts.rounds.max()), 1), float(report.emitted.sum()) / len(slots)
        pacer.record(gear, rounds=rounds, tokens_per_row=tokens, seconds=seconds, waking_seconds=waking)
        for index, request in enumerate(requests):
            _record(request, jax.tree.map(operator.itemgetter(index), report))

    def _pacer(self, rows: int, *, speculating: bool) -> Pacer:
        plain = self.runner.plain_gear
        gears = range(plain + 1 if self.runner.adaptive else 1) if speculating else range(plain, plain + 1)
        return self._pacers.setdefault((self.runner.bucket(rows), gears), Pacer(gears))

    def _compile(self, pacer: Pacer, rows: int, gear: int) -> None:
        if not pacer.is_compiled(gear):
            _, seconds = _timed(self.runner.compile, rows, gear)
            _, call_seconds = _timed(self.runner.burst, range(rows), gear, 0)
            pacer.note_compiled(gear, seconds=seconds, call_seconds=call_seconds)

    def _retire(self) -> None:
        ended = [slot for slot, request in self._running.items() if request.outcome or request.cancelled]
        if ended:
            self.runner.release(ended)
        for slot in ended:
            request = self._running.pop(slot)
            request.outcome = request.outcome or "cancelled"


def _timed[T](function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def _record(request: Request, row: Report) -> None:
    request.output += row.tokens[: row.emitted].tolist()
    request.counts = row.counts if request.counts is None else jax.tree.map(operator.add, request.counts, row.counts)
    match Status(int(row.status)):
        case Status.RUNNING:
            pass
        case Status.STOP:
            request.outcome = "stop"
        case Status.LENGTH:
            request.outcome = "length"
        case Status.NON_FINITE:
            request.outcome = GenerationError(
                f"The model gave NaN or infinite logits after {len(request.output)} tokens. "
                "Check its weights; if it runs in float16, try bfloat16 or float32."
            )
        case status:
            request.outcome = GenerationError(f"A request ended in the unexpected state {status.name}.")
