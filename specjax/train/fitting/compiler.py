"""Compiles a run's programs side by side, while the run gets on with other work."""

import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from jax.stages import Lowered

type Program = Future[Future[object]]


class Compiler:
    """JAX keeps what is compiled here, so the jitted function's first call with those shapes starts at once."""

    def __init__(self) -> None:
        self._lowering = ThreadPoolExecutor(1)  # it is Python, and gains nothing from threads
        self._compiling = ThreadPoolExecutor(os.cpu_count())
        self._programs: dict[Hashable, Program] = {}

    def start(self, name: Hashable, lower: Callable[[], Lowered]) -> Program:
        """Programs start in the order given, and only once for each name."""
        if name not in self._programs:
            self._programs[name] = self._lowering.submit(lambda: self._compiling.submit(lower().compile))
        return self._programs[name]

    def wait(self) -> None:
        wait_for(self._programs.values())

    def close(self) -> None:
        self._lowering.shutdown(cancel_futures=True)
        self._compiling.shutdown(wait=False, cancel_futures=True)


def wait_for(programs: Iterable[Program]) -> None:
    for program in programs:
        program.result().result()
