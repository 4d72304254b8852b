"""Compiling many programs at once, timing them one at a time, and surviving those that fail."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
from jax.stages import Compiled, Lowered

from specjax.bench.results.report import Row
from specjax.errors import brief
from specjax.kernels.device import host_cores

REPEATS = 5
_SECONDS_PER_ROW = 1.0


class Compiler(ThreadPoolExecutor):
    """Leaving its `with` block waits for every program, so that nothing is timed beside a compile."""

    def __init__(self) -> None:
        super().__init__(host_cores())

    def compile(self, lowered: Lowered, options: Mapping[str, Any] | None = None) -> Future[tuple[Compiled, float]]:
        """The program, and the seconds that it took."""

        def work() -> tuple[Compiled, float]:
            began = time.perf_counter()
            return lowered.compile(dict(options or {})), time.perf_counter() - began

        return self.submit(work)


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # from the fastest repeat to the slowest, as a share of the median
    call_seconds: float = 0

    @classmethod
    def of(cls, samples: list[float]) -> Self:
        median = statistics.median(samples)
        return cls(median, (max(samples) - min(samples)) / median)


def seconds_of(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def time_passes(run: Callable[[int], Any], *, least: int = 1, most: int = 10_000) -> Timing:
    """The time of one more pass, where `run(n)` makes n of them. There are at most `3 + REPEATS * most` in all.

    What a call costs whatever its length is timed with no passes, and reported apart.
    """
    seconds_of(lambda: run(1))  # loads the kernels and records the graph
    estimate = seconds_of(lambda: run(2)) / 2
    count = min(max(round(_SECONDS_PER_ROW / REPEATS / estimate), least), most)
    call = statistics.median(seconds_of(lambda: run(0)) for _ in range(REPEATS))
    calls = [seconds_of(lambda: run(count)) for _ in range(REPEATS)]
    # For a tiny model on a busy machine, noise in the call's cost could otherwise leave a negative time.
    timing = Timing.of([max(seconds - call, seconds / 2) / count for seconds in calls])
    return dataclasses.replace(timing, call_seconds=call)


@contextlib.contextmanager
def noting_failure(row: Row, column: str = "error") -> Iterator[None]:
    """Running out of memory has no exception of its own, and one bad row must not cost a sweep the others."""
    try:
        yield
    except Exception as error:
        row[column] = f"{type(error).__name__}: {brief(error, 300)}"
