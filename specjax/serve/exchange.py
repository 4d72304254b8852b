"""One request and its reply: what every route that generates has in common."""

from __future__ import annotations

import abc
import dataclasses
import json
import secrets
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from specjax.engine.params.beam import BeamSearchParams
from specjax.engine.params.sampling import SamplingParams
from specjax.errors import RequestError
from specjax.serve.access.caller import SCOPE_FIELDS
from specjax.serve.errors import ApiError
from specjax.serve.json_object import Json, refusal
from specjax.serve.openai.protocol import GenerationRequest
from specjax.serve.served import Served

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result


class Exchange(abc.ABC):
    """Making one reads the request, which can take long, and may happen in another process.

    So it can be pickled, and keeps no more of the request than the reply needs. Choices are numbered by prompt, then by
    sample.
    """

    id_prefix: str
    end_of_stream = b""
    opens_before_failing = False  # whether a stream that fails at once still has its first events

    prompts: list[Any]  # what to ask of the engine
    has_media = False  # then only the engine can count the prompt's tokens
    prompt_tokens: int
    params: SamplingParams

    def __init__(self, body: GenerationRequest, served: Served) -> None:
        self._served = served
        self.id = new_id(self.id_prefix)
        self._created = int(time.time())
        self._model = served.settings.served_model_name if body.model is None else body.model
        self.stream = body.stream
        self.n = body.n
        if not 1 <= self.n <= served.settings.max_n:
            raise refusal("n", f"must be from 1 to {served.settings.max_n}")
        self._beams = body.beam_settings(self.n, served.settings.max_n, body.controls() if body.use_beam_search else {})
        self.scope = _scope(body)
        self.results: dict[int, Result] = {}
        self.completion_tokens = 0

    @property
    def finished(self) -> bool:
        return len(self.results) == self.n * len(self.prompts)

    @property
    def needs_grammar(self) -> bool:
        """The device follows a thought with one too, to end it or to keep stop tokens out of it."""
        params = self.params
        has_token_stops = params.stop_token_ids or params.stop_token_sequences
        follows = params.thinking_token_budget is not None or (params.reasoning_end and has_token_stops)
        return bool(params.grammar_kind or follows)

    @property
    def cached_tokens(self) -> int:
        return sum(result.cached_tokens for index, result in self.results.items() if index % self.n == 0)

    def engine_params(self, cache_salt: str | None) -> SamplingParams | BeamSearchParams:
        if self._beams:
            settings: Json = self.params.controls() | self._beams | {"cache_salt": cache_salt}
            return BeamSearchParams(**settings)
        # This names every field, so that no default of the LLM's applies.
        return dataclasses.replace(self.params, cache_salt=cache_salt)

    def relax(self, error: RequestError) -> bool:
        """Ask for less after the engine's refusal, if the request allows it. Returns whether to try again."""
        return False

    def note(self, index: int, delta: Delta) -> None:
        self.completion_tokens += len(delta.token_ids)
        if delta.result:
            self.results[index] = delta.result

    def first_events(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def events(self, index: int, delta: Delta) -> list[Json]: ...

    def last_events(self) -> list[Json]:
        return []

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.body()]

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def encoded(self, events: Iterable[Json]) -> bytes:
        """In ASCII, as some clients take U+2028 and its like for the end of an event's line."""
        return "".join(f"{self._event_name(event)}data: {json.dumps(event)}\n\n" for event in events).encode()

    def _event_name(self, event: Json) -> str:
        return ""

    def _controls(self, body: GenerationRequest) -> Json:
        """Keywords for `SamplingParams`."""
        is_base = self._model == self._served.settings.served_model_name
        return body.controls() | {"n": self.n, "lora": None if is_base else self._model}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _scope(body: GenerationRequest) -> Json:
    """The fields that keep a request's cache apart from others'. An empty one names nobody."""
    if body.cache_salt == "":
        raise refusal("cache_salt", "must be a string that is not empty")
    given = {name: getattr(body, name) for name in SCOPE_FIELDS}
    return {name: json.dumps(value) for name, value in given.items() if value not in (None, "")}
