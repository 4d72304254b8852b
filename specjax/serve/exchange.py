"""One request and its reply: what the two endpoints have in common."""

from __future__ import annotations

import abc
import dataclasses
import secrets
import time
from typing import TYPE_CHECKING, Any

from specjax.engine.params.sampling import GRAMMARS, SamplingParams
from specjax.serve.access.caller import SCOPE_FIELDS
from specjax.serve.openai import logprobs
from specjax.serve.openai.json_object import Json, refusal
from specjax.serve.openai.protocol import GenerationRequest
from specjax.serve.openai.vectors import read_vectors
from specjax.serve.served import Served
from specjax.text.prompt_length import check_count

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result


class Exchange(abc.ABC):
    """The constructor only reads the fields, and is quick. Whatever takes time is left to `prepare`.

    Choices are numbered by prompt, then by sample.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationRequest, served: Served) -> None:
        base = served.settings.served_model_name
        name = base if body.model is None else body.model
        self._served = served
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self.stream = body.stream
        self._final_usage = body.stream_options.include_usage
        self._running_usage = body.stream_options.continuous_usage_stats
        self._return_token_ids = body.return_token_ids
        self.n = body.n
        if not 1 <= self.n <= served.settings.max_n:
            raise refusal("n", f"must be from 1 to {served.settings.max_n}")
        self.scope = _scope(body)
        self._controls: Json = body.controls() | {"n": self.n, "lora": None if name == base else name}
        self._wants_prompt_logprobs = "prompt_logprobs" in self._controls
        if self.stream and self._wants_prompt_logprobs:
            raise refusal("prompt_logprobs", "cannot be streamed")
        self._prompts: list[list[int]] = []
        self._embeds: str | None = None  # vectors that precede each prompt
        self._vectors = 0
        self._results: dict[int, Result] = {}
        self._tokens = 0

    @property
    def needs_grammar(self) -> bool:
        return any(name in self._controls for name in GRAMMARS)

    @property
    def finished(self) -> bool:
        return len(self._results) == self.n * len(self._prompts)

    def prepare(self, cache_salt: str) -> tuple[list[list[Any]], SamplingParams]:
        """What to ask of the engine."""
        self._controls["cache_salt"] = cache_salt
        params = dataclasses.replace(self._params())  # names every field, so that no default of the LLM's applies
        self._prompts = self._encode()
        before = [] if self._embeds is None else [read_vectors(self._embeds)]
        self._vectors = sum(map(len, before))
        check_count(self._vectors + max(map(len, self._prompts)), "tokens", self._served.max_model_len)
        return [[*before, *ids] for ids in self._prompts], params

    def note(self, index: int, delta: Delta) -> None:
        self._tokens += len(delta.token_ids)
        if delta.result:
            self._results[index] = delta.result

    def first_chunks(self) -> list[Json]:
        return []

    def chunk(self, index: int, delta: Delta) -> Json:
        choice = {"index": index, **self._streamed_choice(index, delta)}
        if delta.result:
            choice["stop_reason"] = delta.result.stop_reason
        if self._return_token_ids:
            choice["token_ids"] = delta.token_ids
        return self._chunk_of(choice)

    def last_chunks(self) -> list[Json]:
        usage = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return [usage] if self._final_usage else []

    def whole(self) -> Json:
        choices = []
        for index, result in sorted(self._results.items()):
            choice = {"index": index, **self._whole_choice(index, result), "stop_reason": result.stop_reason}
            if self._return_token_ids:
                choice |= {"token_ids": result.token_ids, "prompt_token_ids": result.prompt_token_ids}
            if self._wants_prompt_logprobs:
                choice["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs or (), self._served.tokenizer)
            choices.append(choice)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk_of(self, choice: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": [choice]}
        if self._running_usage or self._final_usage:
            chunk["usage"] = self._counts() if self._running_usage else None
        return chunk

    def _counts(self) -> Json:
        prompt = sum(self._vectors + len(ids) for ids in self._prompts)
        return {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}

    def _usage(self) -> Json:
        cached = sum(result.cached_tokens for index, result in self._results.items() if index % self.n == 0)
        drafted = sum(result.stats.drafted for result in self._results.values())
        accepted = sum(result.stats.accepted for result in self._results.values())
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }

    @abc.abstractmethod
    def _params(self) -> SamplingParams: ...

    @abc.abstractmethod
    def _encode(self) -> list[list[int]]: ...

    @abc.abstractmethod
    def _streamed_choice(self, index: int, delta: Delta) -> Json: ...

    @abc.abstractmethod
    def _whole_choice(self, index: int, result: Result) -> Json: ...


def _scope(body: GenerationRequest) -> Json:
    """The fields that keep a request's cache apart from others'. An empty one names nobody."""
    if body.cache_salt == "":
        raise refusal("cache_salt", "must be a string that is not empty")
    given = {name: getattr(body, name) for name in SCOPE_FIELDS}
    return {name: value for name, value in given.items() if value not in (None, "")}
