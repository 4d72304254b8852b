"""Calls the engine's programs, and compiles them on other threads, side by side and while the engine runs."""

import atexit
import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled

from specjax.engine.executor import beams, programs
from specjax.engine.executor.trace_cache import TraceCache
from specjax.errors import brief
from specjax.kernels.device import host_cores
from specjax.model.streaming import is_on_host

type Build = Callable[[], None]

_log = logging.getLogger("specjax")
_TRACING = threading.Lock()  # it is Python, and gains nothing from threads


class Program(NamedTuple):
    kind: str  # the name of its function in `programs` or `beams`
    rows: int = 1
    # A burst's speculation level, a prefill's width, a search's places, or the page table that it works on.
    size: int = 0


class Compiler:
    """What it compiles lands in JAX's own caches, where the program's first call finds it.

    With a trace cache it holds the programs itself, since JAX never sees those that are loaded.
    """

    def __init__(self, traces: TraceCache | None) -> None:
        self._traces = traces
        self._held: dict[Program, Compiled] = {}
        self._lock = threading.Lock()
        self._queue: dict[Program, Build] = {}
        self._futures: dict[Program, Future[None]] = {}
        self._deferred: set[Program] = set()
        self._threads: set[threading.Thread] = set()

    def call(self, program: Program, *arguments: Any) -> Any:
        self._wait(program)
        if self._traces is None:
            return _function(program)(*arguments)
        if program not in self._held:
            self.builder(program, *arguments)()
        compiled = self._held[program]
        return compiled(*arguments[: len(compiled.args_info[0])])  # without the static ones

    def builder(self, program: Program, *arguments: Any) -> Build:
        """It holds shapes alone, as the state will have been donated by the time that it runs."""
        shapes = jax.tree.map(_shape, arguments)

        def compile() -> Compiled:
            with _TRACING, self._traces.tracing() if self._traces else contextlib.nullcontext():
                traced = _function(program).trace(*shapes)
            return traced.lower().compile()

        def build() -> None:
            if self._traces is None:
                compile()
            else:
                self._held[program] = self._traces.program(program.kind, shapes, compile)

        return build

    def submit(self, builders: Mapping[Program, Build], *, deferred: bool = False) -> list[Future[None]]:
        """They begin in order. The scheduler does without `deferred` ones until they are ready, and keeps a core."""
        cores = max(host_cores() - deferred, 1)
        with self._lock:
            new = {program: build for program, build in builders.items() if program not in self._futures}
            self._queue |= new
            self._futures |= {program: Future() for program in new}
            if deferred:
                self._deferred.update(new)
            for _ in range(min(len(new), cores - len(self._threads))):
                if not self._threads:
                    atexit.register(self._shut_down)
                thread = threading.Thread(target=self._run, name="specjax-compiler", daemon=True)
                self._threads.add(thread)
                thread.start()
            return [self._futures[program] for program in builders]

    def is_deferred(self, program: Program) -> bool:
        return program in self._deferred

    def is_compiled(self, program: Program) -> bool:
        return program in self._futures and self._futures[program].done()

    def _wait(self, program: Program) -> None:
        """Before a call. A program that has not begun is left to the call, which compiles it at once."""
        with self._lock:
            is_taken_back = self._queue.pop(program, None) is not None
        if is_taken_back:
            self._finish(program)
        elif program in self._futures:
            wait([self._futures[program]])

    def _run(self) -> None:
        while job := self._next():
            program, build = job
            try:
                build()
            except Exception as error:
                self._fail(program, error)
            else:
                self._finish(program)

    def _next(self) -> tuple[Program, Build] | None:
        with self._lock:
            if self._queue:
                program = next(iter(self._queue))
                return program, self._queue.pop(program)
            self._threads.remove(threading.current_thread())
            if not self._threads:
                atexit.unregister(self._shut_down)
            return None

    def _finish(self, program: Program) -> None:
        self._deferred.discard(program)
        self._futures[program].set_result(None)

    def _fail(self, program: Program, error: Exception) -> None:
        """One that was deferred stays so. A call tries again, and has somebody to tell."""
        if self.is_deferred(program):
            _log.error("The engine goes on without %s, which did not compile: %s", program, brief(error))
        self._futures[program].set_exception(error)

    def _shut_down(self) -> None:
        """A thread that is inside XLA while the interpreter is torn down would crash it."""
        with self._lock:
            while self._queue:
                del self._futures[self._queue.popitem()[0]]
            threads = list(self._threads)
        for thread in threads:
            thread.join()


def _function(program: Program) -> Any:
    return getattr(beams if program.kind in beams.PROGRAMS else programs, program.kind)


def _shape(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if is_on_host(leaf):
        return jax.ShapeDtypeStruct.like(leaf)
    sharding = leaf.sharding if leaf.committed else None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
