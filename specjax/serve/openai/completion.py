"""`/v1/completions`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specjax.engine.params.sampling import SamplingParams
from specjax.serve.errors import ApiError
from specjax.serve.exchange import Exchange
from specjax.serve.openai import logprobs
from specjax.serve.openai.json_object import Json, refusal
from specjax.serve.openai.protocol import CompletionRequest
from specjax.serve.served import Served
from specjax.text import prompt_length

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result, TokenLogprob
    from specjax.text.detokenizer import Detokenizer


class Completion(Exchange):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, value: Any, served: Served) -> None:
        body = CompletionRequest.read(value, context=served)
        super().__init__(body, served)
        self._embeds = body.prompt_embeds
        prompt = body.prompt
        self._given = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        if self.n * len(self._given) > served.settings.max_n:
            raise refusal("n", f"times the number of prompts must be at most {served.settings.max_n}")
        self._echo = body.echo
        if self._echo and self._embeds:
            raise refusal("echo", "cannot go with prompt_embeds, which have no text")
        self._top = body.logprobs
        # Evaluation tools score a text by asking for no tokens. The engine makes at least one, which is dropped.
        self._prompt_only = body.max_tokens == 0
        self._controls |= {"max_tokens": body.max_tokens or 1, "logprobs": self._top}
        if self._echo and self._top is not None:
            self._controls.setdefault("prompt_logprobs", self._top)
        if self.stream and (self._prompt_only or "prompt_logprobs" in self._controls):
            raise refusal("stream", "cannot be used with max_tokens 0, or with both echo and logprobs")
        if body.best_of not in (None, self.n):
            raise refusal("best_of", f"is supported only as {self.n}", "unsupported_value")
        self._add_special_tokens = body.add_special_tokens
        self._offsets: dict[int, _Offsets] = {}
        self._begun: set[int] = set()
        self._echoes: dict[int, str] = {}

    def note(self, index: int, delta: Delta) -> None:
        if self._prompt_only:
            result = delta.result and dataclasses.replace(
                delta.result, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None
            )
            delta = dataclasses.replace(delta, token_ids=[], result=result)
        super().note(index, delta)

    def _params(self) -> SamplingParams:
        return dataclasses.replace(SamplingParams(**self._controls))  # every field is set, and none left to the engine

    def _encode(self) -> list[list[int]]:
        return [self._ids(each) for each in self._given]

    def _ids(self, prompt: Any) -> list[int]:
        limit = self._served.max_model_len
        if isinstance(prompt, str):
            ids = self._served.tokenizer.encode(prompt, add_special_tokens=self._add_special_tokens, limit=limit)
        elif isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
            ids = prompt
        else:
            raise ApiError("prompt must be a string, a list of token ids, or a list of either.", param="prompt")
        prompt_length.check_count(len(ids), "tokens", limit)
        return ids

    def _streamed_choice(self, index: int, delta: Delta) -> Json:
        echo = "" if index in self._begun else self._echoed(index)
        self._begun.add(index)
        return {
            "text": echo + (delta.text or ""),
            "logprobs": self._logprobs(index, delta.token_ids, delta.logprobs or (), delta.result),
            "finish_reason": delta.result and delta.result.finish_reason,
        }

    def _whole_choice(self, index: int, result: Result) -> Json:
        scores = self._logprobs(index, result.token_ids, result.logprobs or (), result)
        if scores and self._echo:
            before = self._prompt_logprobs(index, result)
            scores = {name: before[name] + column for name, column in scores.items()}
        return {
            "text": self._echoed(index) + (result.text or ""),
            "logprobs": scores,
            "finish_reason": result.finish_reason,
        }

    def _echoed(self, index: int) -> str:
        number = index // self.n
        if number not in self._echoes:
            self._echoes[number] = self._text(self._given[number]) if self._echo else ""
        return self._echoes[number]

    def _text(self, given: str | list[int]) -> str:
        if isinstance(given, str):
            return given
        detokenizer = self._served.tokenizer.detokenizer([])
        return detokenizer.push(given) + detokenizer.flush()

    def _prompt_logprobs(self, index: int, result: Result) -> Json:
        """A prompt that came as text is echoed as it came, with the names of its special tokens."""
        tokenizer = self._served.tokenizer
        given = self._given[index // self.n]
        if isinstance(given, str):
            offsets = tokenizer.offsets(given, add_special_tokens=self._add_special_tokens)
        else:
            offsets = list(map(_Offsets(tokenizer.detokenizer([])).advance, given))
        return logprobs.for_completion(result.prompt_token_ids, result.prompt_logprobs or (), offsets, tokenizer)

    def _logprobs(
        self, index: int, ids: Sequence[int], entries: Sequence[TokenLogprob], result: Result | None
    ) -> Json | None:
        if self._top is None:
            return None
        tokenizer = self._served.tokenizer
        echo = len(self._echoed(index))
        if index not in self._offsets:
            self._offsets[index] = _Offsets(tokenizer.detokenizer(self._prompts[index // self.n]))
        offsets = list(map(self._offsets[index].advance, ids))
        if result:  # the tokens of a stop are listed, though their text is not
            offsets = [min(offset, len(result.text or "")) for offset in offsets]
        return logprobs.for_completion(ids, entries, [echo + offset for offset in offsets], tokenizer)


@dataclasses.dataclass
class _Offsets:
    """Where in a choice's text each token starts."""

    detokenizer: Detokenizer
    length: int = 0

    def advance(self, token_id: int) -> int:
        start = self.length
        self.length += len(self.detokenizer.push([token_id]))
        return start
