"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

from aiohttp import web

from specjax.engine.params.transcription import TranscriptionParams
from specjax.media.transcription import FORMATS, Transcription
from specjax.serve.errors import ApiError
from specjax.serve.gateway import RequestHandle
from specjax.serve.json_object import refusal
from specjax.serve.served import Served

if TYPE_CHECKING:
    from specjax.engine.llm import LLM
    from specjax.engine.params.sampling import SamplingParams
    from specjax.engine.requests.prompts import Prompt
    from specjax.engine.requests.results import Result

_CHOICES = {
    "response_format": FORMATS,
    "stream": ("false", "true"),
    "timestamp_granularities[]": ("segment",),
    "chunking_strategy": ("auto",),
}
_FIELDS = {"file", "model", "language", "prompt", "temperature", "seed", *_CHOICES}
_CONTENT_TYPES = {"json": "application/json", "verbose_json": "application/json", "vtt": "text/vtt"}


class _Ended(Exception):
    """The request's handle was closed."""


class Upload:
    """One request, from its form."""

    def __init__(self, form: Mapping[str, Any], task: str, served: Served, handle: RequestHandle) -> None:
        for name, value in form.items():
            _check_field(name, value)
        if "file" not in form:
            raise refusal("file", "is required, in a body of type multipart/form-data")
        name = form.get("model", served.settings.served_model_name)
        served.check_name(name)
        self._format = form.get("response_format", "json")
        self.stream = form.get("stream") == "true"
        if self.stream and self._format not in ("json", "text"):
            raise refusal("stream", "needs the response_format json or text")
        self._file = form["file"].file
        self._handle = handle
        self._params = TranscriptionParams(
            language=form.get("language") or None,
            task=task,
            prompt=form.get("prompt"),
            temperature=_number(form, "temperature", float),
            seed=_number(form, "seed", int),
            logprobs=self._format == "verbose_json",
            lora=None if name == served.settings.served_model_name else name,
            cache_salt=handle.caller.cache_salt({}),
            max_seconds=served.settings.max_audio_seconds,
        )

    @property
    def content_type(self) -> str:
        return f"{_CONTENT_TYPES.get(self._format, 'text/plain')}; charset=utf-8"

    async def windows(self, llm: LLM, threads: Executor) -> AsyncIterator[Transcription]:
        """The transcription so far, after each."""
        handle = self._handle
        group = (*handle.caller.group_of({}), object())

        def run(prompt: Prompt, params: SamplingParams) -> Result:
            job = llm.submit(prompt, params, group=group)
            handle.add(job)
            [result] = job.results()
            if result.finish_reason == "cancelled":
                raise _Ended
            return result

        loop = asyncio.get_running_loop()
        audio = await loop.run_in_executor(threads, self._file.read)  # aiohttp closes the file if the client leaves
        windows = llm.transcribe_windows(audio, self._params, run)
        try:
            while progress := await loop.run_in_executor(threads, next, windows, None):
                yield progress.so_far
        except _Ended:
            await handle.deltas()  # raises the cause

    async def whole(self, windows: AsyncIterator[Transcription]) -> bytes:
        async for so_far in windows:
            last = so_far
        return last.formatted(self._format).encode()

    async def events(self, windows: AsyncIterator[Transcription]) -> AsyncIterator[bytes]:
        """One for each window that has speech."""
        said = ""
        async for so_far in windows:
            if delta := so_far.text[len(said) :]:
                yield _event(type="transcript.text.delta", delta=delta)
            said = so_far.text
        yield _event(type="transcript.text.done", text=said) + b"data: [DONE]\n\n"


def failure_event(error: ApiError) -> bytes:
    return _event(**error.body())


def _event(**fields: Any) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


def _check_field(name: str, value: object) -> None:
    if name not in _FIELDS:
        raise refusal(name[:100], "is not supported by this server")
    if not isinstance(value, web.FileField if name == "file" else str):
        raise refusal(name, "must be a file with a name" if name == "file" else "must be text")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise refusal(name, f"must be {' or '.join(_CHOICES[name])}")


def _number[T](form: Mapping[str, Any], name: str, kind: type[T]) -> T:
    try:
        return kind(form.get(name, 0))  # type: ignore[call-arg]
    except ValueError:
        raise refusal(name, "must be a number") from None
