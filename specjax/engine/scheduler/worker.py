"""The engine's thread. It alone touches the device's state, so Ctrl-C in a caller can never leave that half changed."""

import atexit
import collections
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from specjax.engine.scheduler.scheduler import Scheduler
from specjax.errors import GenerationError, SpecjaxError, brief, out_of_memory

_log = logging.getLogger("specjax")


class Worker:
    """The thread lives only while there is work, so an `LLM` needs no closing."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._tasks = collections.deque[tuple[Callable[[], Any], Future[Any]]]()
        self._lock = threading.RLock()  # the garbage collector may cancel a stream from inside any thread's call
        self._thread: threading.Thread | None = None

    def post[T](self, task: Callable[[], T]) -> Future[T]:
        """Run a task between two steps."""
        future = Future[T]()
        with self._lock:
            self._tasks.append((task, future))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="specjax", daemon=True)
                atexit.register(self._shut_down)
                self._thread.start()
        return future

    def _run(self) -> None:
        while self._has_work():
            while self._tasks:
                task, future = self._tasks.popleft()
                try:
                    future.set_result(task())
                except SpecjaxError as error:  # the task's own, so the requests can start again
                    self.scheduler.restart()
                    future.set_exception(error)
                except Exception as error:
                    future.set_exception(self._fail(error))
            try:
                if not self.scheduler.idle:
                    self.scheduler.step()
            except Exception as error:
                self._fail(error)

    def _has_work(self) -> bool:
        with self._lock:
            if self._tasks or not self.scheduler.idle:
                return True
            self._thread = None
            atexit.unregister(self._shut_down)
            return False

    def _fail(self, error: Exception) -> GenerationError:
        cause = str(error)
        if not isinstance(error, SpecjaxError):
            _log.debug("The engine failed", exc_info=error)
            cause = out_of_memory(error) or f"The engine failed: {type(error).__name__}: {error}"
        failure = GenerationError(brief(cause, 500))
        failure.__cause__ = error
        self.scheduler.restart(failure)
        return failure

    def _shut_down(self) -> None:
        """A thread that is inside XLA while the interpreter is torn down would crash it."""
        with self._lock:
            thread = self._thread
            if thread is not None:
                self.post(self.scheduler.cancel)
        if thread is not None:
            thread.join()
