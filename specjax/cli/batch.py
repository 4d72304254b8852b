"""Answers many prompts in bounded memory, and hands each answer on as soon as those before it have gone."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from specjax.cli.failures import undisturbed
from specjax.errors import GenerationError, RequestError, SpecjaxError

if TYPE_CHECKING:
    from specjax.engine.requests.job import Job
    from specjax.engine.requests.results import Result


@dataclasses.dataclass(frozen=True)
class Answer:
    number: int  # of the prompt, from 1
    results: Sequence[Result]  # of the samples that ended well
    error: SpecjaxError | None = None


def answer_in_order(
    prompts: Iterable[str], submit: Callable[[str], Job], write: Callable[[Answer], None], *, window: int
) -> None:
    """At most `window` prompts are held at once. After a signal, what has finished is written, with gaps if need be."""
    held = collections.deque[tuple[int, "Job | RequestError"]]()

    def write_oldest() -> None:
        answer = _wait(*held[0])
        with undisturbed():
            held.popleft()
            write(answer)

    try:
        for number, prompt in enumerate(prompts, 1):
            if len(held) == window:
                write_oldest()
            try:
                held.append((number, submit(prompt)))
            except RequestError as error:
                held.append((number, error))
        while held:
            write_oldest()
    except KeyboardInterrupt:
        with contextlib.suppress(BrokenPipeError), undisturbed():  # Ctrl-C may have ended the pipe's reader too
            for number, job in held:
                write(Answer(number, [], job) if isinstance(job, RequestError) else Answer(number, job.finished()))
        raise


def _wait(number: int, job: Job | RequestError) -> Answer:
    if isinstance(job, RequestError):
        return Answer(number, [], job)
    try:
        return Answer(number, job.results())
    except GenerationError as error:
        return Answer(number, job.finished(), error)
