"""Saying when a command waits for the compiler, and telling that time from the time spent generating."""

import sys
import threading
import time
from typing import Any, Self

from specjax.terminal import say

_STAGES = ("/jax/core/compile/", "/specjax/compile/")  # tracing, lowering, and compiling or reading from a cache
_PATIENCE = 2.0  # seconds of compiling between two pieces of output that pass without a word


class CompileClock:
    """Inside its `with` block, it follows JAX's reports of each stage's start and end, which nest and overlap."""

    def __init__(self) -> None:
        self.seconds = 0.0  # spent compiling
        self._lock = threading.Lock()
        self._stages: list[tuple[int, str, float]] = []  # those under way: the thread, the name and the start
        self._stopped_at = 0.0
        self._announce_at: float | None = 0.0  # the value of `seconds` at which to speak
        self._timer: threading.Timer | None = None
        self._mid_line = False

    def __enter__(self) -> Self:
        from jax import monitoring

        monitoring.register_scalar_listener(self._start)
        monitoring.register_event_time_span_listener(self._end)
        return self

    def __exit__(self, *_: object) -> None:
        from jax import monitoring

        monitoring.unregister_scalar_listener(self._start)
        monitoring.unregister_event_time_span_listener(self._end)
        self._announce_at = None

    def now(self) -> float:
        """Seconds, on a clock that stands still while anything compiles."""
        with self._lock:
            return (self._stopped_at if self._stages else time.perf_counter()) - self.seconds

    def note_output(self, *, mid_line: bool = False) -> None:
        """The user has seen progress, so the next long wait needs explaining again."""
        self._announce_at = self.seconds + _PATIENCE
        self._mid_line = mid_line

    def _start(self, event: str, value: float, **_: Any) -> None:
        if not event.startswith(_STAGES):
            return
        with self._lock:
            self._stages.append((threading.get_ident(), event, value))
            if len(self._stages) > 1:
                return
            self._stopped_at = time.perf_counter()
            if (due := self._announce_at) is not None:
                self._timer = threading.Timer(due - self.seconds, self._announce)
                self._timer.daemon = True
                self._timer.start()

    def _end(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        stage = (threading.get_ident(), event, start_time)
        with self._lock:
            if stage not in self._stages:
                return
            self._stages.remove(stage)
            if not self._stages:
                self.seconds += time.perf_counter() - self._stopped_at
                if self._timer:
                    self._timer.cancel()

    def _announce(self) -> None:
        with self._lock:
            if self._announce_at is None:
                return
            self._announce_at = None
        start = "\n" if self._mid_line and sys.stdout.isatty() else ""
        say(f"{start}Compiling. This can take a minute or two, and less the next time.")
