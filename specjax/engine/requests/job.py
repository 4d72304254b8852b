"""A caller's handle on its requests."""

import queue
import threading
from collections.abc import Callable, Hashable, Iterator

from specjax.engine.requests.request import Request
from specjax.engine.requests.results import Delta, Result
from specjax.engine.scheduler.worker import Worker
from specjax.errors import GenerationError, RequestError

type Listener = Callable[[Delta | GenerationError], object]


class Job:
    """Making one starts its requests. Any thread may use it."""

    def __init__(
        self,
        worker: Worker,
        requests: list[Request],
        listener: Listener | None = None,
        group: tuple[Hashable, ...] | None = None,
    ) -> None:
        if group is None:
            group = (object(),)
        _check_group(group)
        self._worker = worker
        self._requests = requests
        self._samples = self._samples_of(requests)
        self._listener = listener
        self._outcomes: dict[Request, Result | GenerationError] = {}
        self._listener_error: Exception | None = None
        self._done = threading.Event()
        for request in requests:
            request.notify = self._notify
            request.streaming = listener is not None
            request.group = group
        worker.post(lambda: worker.scheduler.add(requests) if requests else self._done.set())

    @property
    def prompt_length(self) -> int:
        """In tokens, with a token for each feature of an image or a recording."""
        return len(self._requests[0].prompt)

    def finished(self) -> list[Result]:
        """The results of the samples that have ended so far. It does not wait."""
        outcomes = [self._outcomes.get(sample) for sample in self._samples]
        return [outcome for outcome in outcomes if isinstance(outcome, Result)]

    def cancel(self) -> None:
        """The samples that have not ended yet end with the tokens that they have, as "cancelled"."""
        if not self._done.is_set():
            self._worker.post(lambda: self._worker.scheduler.cancel(self._requests))

    def results(self) -> list[Result]:
        """Wait for every sample. If one has failed, its error carries the results of the others."""
        self._done.wait()
        if self._listener_error:
            raise self._listener_error
        outcomes = [self._outcomes[sample] for sample in self._samples]
        results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
        for number, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, GenerationError):
                error = type(outcome)(f"Result {number} of {len(outcomes)}: {outcome}" if results else str(outcome))
                error.results = [each if isinstance(each, Result) else None for each in outcomes]
                raise error from outcome.__cause__
        return results

    def _samples_of(self, requests: list[Request]) -> list[Request]:
        """What gives the results."""
        return requests

    def _notify(self, request: Request) -> None:
        speculator, result = self._worker.scheduler.runner.speculator, None
        if request.done and not request.error:
            result = request.result(speculator.backend, speculator.rule.fidelity.value)
        if self._listener and not self._listener_error:
            try:
                self._listener(request.error or request.output.take(request.index, result))
            except Exception as error:  # one caller's fault must not stop the engine
                self._listener_error = error
                self.cancel()
        if outcome := request.error or result:
            self._outcomes[request] = outcome
            request.notify = Request.notify  # breaks a cycle, so that memory is freed at once
            if len(self._outcomes) == len(self._samples):
                self._done.set()


def _check_group(group: object) -> None:
    """In the caller's thread, as a failure on the engine's would end every request."""
    if not isinstance(group, tuple):
        raise RequestError(f"group must be a tuple, not {type(group).__name__}")
    try:
        hash(group)
    except TypeError as error:
        raise RequestError(f"group must hold only hashable values: {error}") from None


def stream(worker: Worker, requests: list[Request]) -> Iterator[Delta]:
    pieces = queue.SimpleQueue[Delta | GenerationError]()
    job, unfinished = Job(worker, requests, pieces.put), len(requests)
    try:
        while unfinished:
            if isinstance(piece := pieces.get(), GenerationError):
                raise piece
            unfinished -= piece.result is not None
            yield piece
    finally:
        job.cancel()
