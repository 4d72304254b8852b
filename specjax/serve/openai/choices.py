"""A reply that is a list of choices: what chats and completions have in common."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

from specjax.serve.exchange import Exchange
from specjax.serve.json_object import Json
from specjax.serve.openai import logprobs
from specjax.serve.openai.protocol import GenerationRequest
from specjax.serve.served import Served

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result


class ChoicesExchange(Exchange):
    whole_object: str
    chunk_object: str
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, body: GenerationRequest, served: Served) -> None:
        super().__init__(body, served)
        self._head = {"id": self.id, "created": self._created, "model": self._model}
        self._final_usage = body.stream_options.include_usage
        self._running_usage = body.stream_options.continuous_usage_stats
        self._return_token_ids = body.return_token_ids
        self._wants_prompt_logprobs = "prompt_logprobs" in (body.model_extra or {})

    def events(self, index: int, delta: Delta) -> list[Json]:
        choice = {"index": index, **self._streamed_choice(index, delta)}
        if delta.result:
            choice |= self._ending(delta.result)
        if self._return_token_ids:
            choice["token_ids"] = delta.token_ids
        return [self._chunk_of(choice)]

    def last_events(self) -> list[Json]:
        usage = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return [usage] if self._final_usage else []

    def whole(self) -> Json:
        choices = [self._finished_choice(index, result) for index, result in sorted(self.results.items())]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _finished_choice(self, index: int, result: Result) -> Json:
        choice = {"index": index, **self._whole_choice(index, result), **self._ending(result)}
        if self._return_token_ids:
            choice |= {"token_ids": result.token_ids, "prompt_token_ids": result.prompt_token_ids}
        return choice

    def _ending(self, result: Result) -> Json:
        """The engine scores a prompt once its sample has ended."""
        ending: Json = {"stop_reason": result.stop_reason}
        if self._wants_prompt_logprobs:
            ending["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs or (), self._served.tokenizer)
        return ending

    def _chunk_of(self, choice: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": [choice]}
        if self._running_usage or self._final_usage:
            chunk["usage"] = self._counts() if self._running_usage else None
        return chunk

    def _counts(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def _usage(self) -> Json:
        drafted = sum(result.stats.drafted for result in self.results.values())
        accepted = sum(result.stats.accepted for result in self.results.values())
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }

    @abc.abstractmethod
    def _streamed_choice(self, index: int, delta: Delta) -> Json: ...

    @abc.abstractmethod
    def _whole_choice(self, index: int, result: Result) -> Json: ...
