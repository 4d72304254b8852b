"""Between the event loop and the engine's thread. Nothing that a client does can make either wait."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from specjax.errors import GenerationError, RequestError
from specjax.serve.access.admission import AdmissionLimit, FairThreadPool, Permit
from specjax.serve.access.caller import Caller
from specjax.serve.errors import ApiError
from specjax.serve.json_object import parse_json
from specjax.serve.reader import Read, Readers

if TYPE_CHECKING:
    from specjax.engine.llm import LLM
    from specjax.engine.requests.job import Job
    from specjax.engine.requests.results import Delta
    from specjax.serve.exchange import Exchange
    from specjax.serve.served import Served

type JobOutput = Delta | GenerationError | ApiError

_LARGE_BODY = 2**14
# Long enough for the engine to post a whole burst's deltas, so that it wakes the loop once and not once for each.
_GATHER_SECONDS = 0.001


class RequestHandle:
    """An admitted request: its jobs, and what they have sent."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.media_permit = Permit(caller.group, self.fail)
        self._jobs: list[Job] = []
        self._closed = False
        self._items: list[tuple[int, JobOutput]] = []
        self._arrived = asyncio.Event()

    async def deltas(self) -> list[tuple[int, Delta]]:
        """All that has come since the last call, with the number of each one's choice."""
        await self._arrived.wait()
        self._arrived.clear()
        items = self._items
        self._items = []
        deltas = []
        for first_choice, item in items:
            if isinstance(item, Exception):
                raise item
            deltas.append((first_choice + item.index, item))
        return deltas

    def put(self, first_choice: int, item: JobOutput) -> None:
        if not self._closed:
            self._items.append((first_choice, item))
            self._arrived.set()

    def add(self, job: Job) -> None:
        """Runs on a worker's thread, perhaps after the client has left."""
        self._jobs.append(job)
        if self._closed:
            self.close()

    def fail(self, error: ApiError) -> None:
        self.put(0, error)
        self.close()

    def close(self) -> None:
        self._closed = True
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.cancel()


class Gateway:
    def __init__(self, llm: LLM, served: Served) -> None:
        max_queue = served.settings.max_queue
        self._llm = llm
        self._served = served
        self.readers = Readers(served, lambda: llm.backend == "native" and llm.metrics().running > 0)
        self._admission = AdmissionLimit(max_queue, "requests")
        # A request that waits holds its pixels or its samples, which may take a hundred megabytes.
        most_media = max(max_queue // 8, 1)
        self._media_admission = AdmissionLimit(most_media, "requests with images or audio")
        self.transcribers = ThreadPoolExecutor(most_media, "specjax transcriber")  # they mostly wait for the engine
        self._loop = asyncio.get_running_loop()
        self._requests: set[RequestHandle] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._draining = False
        self._undelivered: collections.deque[tuple[RequestHandle, int, JobOutput]] = collections.deque()
        self._delivery_due = False
        # Slow work has threads of its own, and only a share of the queue, so a flood of it leaves room for the rest.
        self._ordinary = FairThreadPool("requests", max_queue)
        self._large = FairThreadPool("large requests", max(max_queue // 4, 1))
        self._grammars = FairThreadPool("grammars", max(max_queue // 4, 1))

    def __len__(self) -> int:
        return len(self._requests)

    def check_health(self) -> None:
        if failure := self._llm.metrics().failure:
            raise ApiError(failure, status=503)
        if self._draining:
            raise _shutting_down()

    @contextlib.contextmanager
    def admit(self, caller: Caller) -> Iterator[RequestHandle]:
        """Hold a place in the queue. Leaving it cancels whatever is still running."""
        if self._draining:
            raise _shutting_down()
        handle = RequestHandle(caller)
        permit = Permit(caller.group, handle.fail)
        self._admission.acquire(permit)
        self._requests.add(handle)
        self._idle.clear()
        try:
            yield handle
        finally:
            handle.close()
            self._admission.release(permit)
            self._media_admission.release(handle.media_permit)
            self._requests.remove(handle)
            if not self._requests:
                self._idle.set()

    async def answer[T](self, handle: RequestHandle, read: Read[T], body: bytes) -> T:
        """For a request that the engine has no part in."""
        return await self._threads_for(body).run(handle.caller.group, lambda: self._read(read, body))

    async def submit(self, handle: RequestHandle, read: Read[Exchange], body: bytes) -> Exchange:
        def prepare() -> Exchange:
            exchange = self._read(read, body)
            if not (exchange.needs_grammar or exchange.has_media):
                self._start(handle, exchange)
            return exchange

        exchange = await self._threads_for(body).run(handle.caller.group, prepare)
        if exchange.has_media:
            self.admit_media(handle)
        if exchange.needs_grammar or exchange.has_media:
            threads = self._grammars if exchange.needs_grammar else self._large
            await threads.run(handle.caller.group, lambda: self._start(handle, exchange))
        return exchange

    def admit_media(self, handle: RequestHandle) -> None:
        self._media_admission.acquire(handle.media_permit)

    async def drain(self) -> None:
        """Admit no more, and wait for the requests under way."""
        self._draining = True
        await self._idle.wait()

    def close(self) -> None:
        """End the requests that are left with an error."""
        for handle in self._requests:
            handle.fail(_shutting_down())
        for threads in (self._ordinary, self._large, self._grammars):
            threads.close(_shutting_down())
        self.transcribers.shutdown(wait=False)

    def _threads_for(self, body: bytes) -> FairThreadPool:
        return self._large if len(body) > _LARGE_BODY else self._ordinary

    def _read[T](self, read: Read[T], body: bytes) -> T:
        return self.readers.read(read, body) if len(body) > _LARGE_BODY else read(parse_json(body), self._served)

    def _start(self, handle: RequestHandle, exchange: Exchange) -> None:
        caller = handle.caller
        params = exchange.engine_params(caller.cache_salt(exchange.scope))
        group = (*caller.group_of(exchange.scope), object())  # its prompts take one share between them
        try:
            for index, prompt in enumerate(exchange.prompts):
                on_delta = functools.partial(self._post, handle, index * exchange.n)
                job = self._llm.submit(prompt, params, on_delta, group=group)
                handle.add(job)
                if exchange.has_media:
                    exchange.prompt_tokens = job.prompt_length
        except RequestError as error:
            if not exchange.relax(error):
                raise
            self._start(handle, exchange)

    def _post(self, handle: RequestHandle, first_choice: int, item: JobOutput) -> None:
        """Runs on the engine's thread."""
        self._undelivered.append((handle, first_choice, item))
        if not self._delivery_due:
            self._delivery_due = True
            with contextlib.suppress(RuntimeError):  # a cancelled job's last delta may outlive the loop
                self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._deliver)

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._undelivered:
            handle, first_choice, item = self._undelivered.popleft()
            handle.put(first_choice, item)


def _shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503)
