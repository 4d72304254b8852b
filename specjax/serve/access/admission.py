"""The server's queues. When one is full, the client that holds most of it is the one to be turned away."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from specjax.engine.scheduler.fairness import FairQueue, Group, Shares
from specjax.serve.errors import ApiError

_THREADS = 2


class Permit:
    """Counts toward a limit while it is held. `evict` is called if it is taken away for another client."""

    def __init__(self, group: Group, evict: Callable[[ApiError], None]) -> None:
        self.group = group
        self.evict = evict


class AdmissionLimit:
    """Gives out permits, up to a number."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit = limit
        self._what = what
        self._taken = Shares[Permit]({})

    def acquire(self, permit: Permit) -> None:
        if len(self._taken) >= self._limit:
            displaced = self._taken.displaced_by(permit, 1)
            message = f"The server has its limit of {self._limit} {self._what}. Try again shortly."
            full = ApiError(message, status=429, code="queue_full")
            if displaced is None:
                raise full
            self.release(displaced)
            displaced.evict(full)
        self._taken.add(permit, 1)

    def release(self, permit: Permit) -> None:
        self._taken.discard(permit)


class FairThreadPool:
    """Threads for one kind of preparation. Clients take turns at them."""

    def __init__(self, name: str, limit: int) -> None:
        self._admission = AdmissionLimit(limit, f"{name} to prepare")
        self._threads = ThreadPoolExecutor(max_workers=_THREADS, thread_name_prefix=f"specjax {name}")
        self._waiting = FairQueue[_Task]()
        self._running: set[_Task] = set()

    async def run[T](self, group: Group, work: Callable[[], T]) -> T:
        task = _Task(group)
        self._admission.acquire(task)
        self._waiting.add(task)
        try:
            self._schedule()
            await task.scheduled.wait()
            if task.error:
                raise task.error
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._admission.release(task)
            self._waiting.discard(task)
            self._running.discard(task)
            self._schedule()

    def close(self, error: ApiError) -> None:
        for task in (*self._waiting, *self._running):
            task.evict(error)
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _schedule(self) -> None:
        while self._waiting and len(self._running) < _THREADS:
            task = next(self._waiting.in_order(Shares(dict.fromkeys(self._running, 1))))
            self._waiting.discard(task)
            self._running.add(task)
            task.scheduled.set()


class _Task(Permit):
    """Work that has begun cannot be stopped, so an eviction comes too late for it."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, self._refuse)
        self.scheduled = asyncio.Event()
        self.error: ApiError | None = None

    def _refuse(self, error: ApiError) -> None:
        self.error = error
        self.scheduled.set()
