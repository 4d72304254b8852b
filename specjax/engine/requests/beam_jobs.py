"""How a caller follows its searches: as beams, or as a job whose samples are the best beams."""

import dataclasses
import queue
from collections.abc import Iterator

from specjax.engine.params.beam import Beam
from specjax.engine.requests.beams import Hypothesis
from specjax.engine.requests.conflicts import DeadEndError
from specjax.engine.requests.job import Job
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.worker import Worker
from specjax.errors import GenerationError


def follow_searches(worker: Worker, requests: list[Request], *, streaming: bool) -> Iterator[tuple[int, list[Beam]]]:
    """The number of a search and its beams, when it ends; and if `streaming`, whenever it has moved on."""
    news = queue.SimpleQueue[tuple[Request, list[Hypothesis], bool]]()

    def notify(request: Request) -> None:
        assert request.search is not None
        news.put((request, request.search.best(), request.done))

    group = (object(),)
    numbers = {request: number for number, request in enumerate(requests)}
    for request in requests:
        request.notify = notify
        request.streaming = streaming
        request.group = group
    worker.post(lambda: worker.scheduler.add(requests))
    try:
        while numbers:
            request, best, is_last = news.get()
            number = numbers.pop(request) if is_last else numbers[request]
            if is_last and request.error:
                prefix = f"Prompt {number + 1}: " if len(requests) > 1 else ""
                raise type(request.error)(f"{prefix}{request.error}") from request.error.__cause__
            if is_last and request.output.finish_reason == "cancelled":
                raise GenerationError("The engine shut down before the search had ended")
            assert request.search is not None
            yield number, [request.search.beam(each) for each in best]
    finally:
        if numbers:
            worker.post(lambda: worker.scheduler.cancel(requests))


class BeamJob(Job):
    """Sample i is the i-th best beam. Until the end, each is given only the tokens that all are sure to have."""

    def _samples_of(self, requests: list[Request]) -> list[Request]:
        [request] = requests
        search = request.search
        assert search is not None
        return [dataclasses.replace(request, index=index, output=search.new_output()) for index in range(search.n)]

    def _notify(self, request: Request) -> None:
        if request.done:
            request.notify = Request.notify  # breaks a cycle, so that memory is freed at once
            return self._conclude(request)
        assert request.search is not None
        settled = request.search.settled()
        for sample in self._samples if settled else ():
            assert settled is not None
            sample.output.add_plain(settled.entries(len(sample.output.tokens)))
            sample.output.settle()
            if sample.output.has_news:
                super()._notify(sample)

    def _conclude(self, request: Request) -> None:
        assert request.search is not None
        best = request.search.best()
        is_cancelled = request.output.finish_reason == "cancelled"
        for sample in self._samples:
            sample.done = True
            sample.error = request.error
            sample.cached_tokens = request.cached_tokens
            if sample.index < len(best):
                sample.output.add_plain(best[sample.index].entries(len(sample.output.tokens)))
                sample.output.end(best[sample.index].finish_reason or "cancelled")
            elif is_cancelled:
                sample.output.end("cancelled")
            else:
                sample.error = sample.error or DeadEndError(f"The controls left only {len(best)} beams; lower n.")
            super()._notify(sample)
