"""The server's queues. When one is full, the client that holds most of it is the one to be turned away."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from specjax.engine.scheduler.fairness import FairQueue, Group, Shares
from specjax.serve.errors import ApiError

_THREADS = 2


class Place:
    def __init__(self, group: Group, evict: Callable[[ApiError], None]) -> None:
        self.group = group
        self.evict = evict


class Places:
    """A limited number of them."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit = limit
        self._what = what
        self._taken = Shares[Place]({})

    def take(self, place: Place) -> None:
        if len(self._taken) >= self._limit:
            displaced = self._taken.displaced_by(place, 1)
            message = f"The server has its limit of {self._limit} {self._what}. Try again shortly."
            full = ApiError(message, status=429, code="queue_full")
            if displaced is None:
                raise full
            self.leave(displaced)
            displaced.evict(full)
        self._taken.add(place, 1)

    def leave(self, place: Place) -> None:
        self._taken.discard(place)


class Lane:
    """Threads for one kind of preparation. Clients take turns at them."""

    def __init__(self, name: str, limit: int) -> None:
        self._places = Places(limit, f"{name} to prepare")
        self._threads = ThreadPoolExecutor(max_workers=_THREADS, thread_name_prefix=f"specjax {name}")
        self._waiting = FairQueue[_Turn]()
        self._running: set[_Turn] = set()

    async def run[T](self, group: Group, work: Callable[[], T]) -> T:
        turn = _Turn(group)
        self._places.take(turn)
        self._waiting.add(turn)
        try:
            self._call_next()
            await turn.called.wait()
            if turn.error:
                raise turn.error
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._places.leave(turn)
            self._waiting.discard(turn)
            self._running.discard(turn)
            self._call_next()

    def close(self, error: ApiError) -> None:
        for turn in (*self._waiting, *self._running):
            turn.evict(error)
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _call_next(self) -> None:
        while self._waiting and len(self._running) < _THREADS:
            turn = next(self._waiting.in_order(Shares(dict.fromkeys(self._running, 1))))
            self._waiting.discard(turn)
            self._running.add(turn)
            turn.called.set()


class _Turn(Place):
    """Work that has begun cannot be stopped, so an eviction comes too late for it."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, self._refuse)
        self.called = asyncio.Event()
        self.error: ApiError | None = None

    def _refuse(self, error: ApiError) -> None:
        self.error = error
        self.called.set()
