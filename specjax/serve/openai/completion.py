"""`/v1/completions`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specjax.engine.params.sampling import SamplingParams
from specjax.serve.errors import ApiError
from specjax.serve.json_object import Json, refusal
from specjax.serve.openai import logprobs
from specjax.serve.openai.choices import ChoicesExchange
from specjax.serve.openai.protocol import CompletionRequest
from specjax.serve.openai.vectors import read_vectors
from specjax.serve.served import Served
from specjax.text import prompt_length

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result, TokenLogprob
    from specjax.text.detokenizer import Detokenizer


class Completion(ChoicesExchange):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, value: Any, served: Served) -> None:
        body = CompletionRequest.read(value, context=served)
        super().__init__(body, served)
        prompt = body.prompt
        given = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        if self.n * len(given) > served.settings.max_n:
            raise refusal("n", f"times the number of prompts must be at most {served.settings.max_n}")
        self._echo = body.echo
        if self._echo and body.prompt_embeds:
            raise refusal("echo", "cannot go with prompt_embeds, which have no text")
        if self._beams and self._echo and body.logprobs is not None:
            raise refusal("echo", "cannot go with both logprobs and use_beam_search")
        if body.best_of not in (None, self.n):
            raise refusal("best_of", f"is supported only as {self.n}", "unsupported_value")
        self._top = body.logprobs
        # Evaluation tools score a text by asking for no tokens. The engine makes at least one, which is dropped.
        self._prompt_only = body.max_tokens == 0
        controls: Json = self._controls(body) | {"max_tokens": body.max_tokens or 1, "logprobs": self._top}
        if self._echo and self._top is not None:
            controls.setdefault("prompt_logprobs", self._top)
        self.params = SamplingParams(**controls)
        self._add_special_tokens = body.add_special_tokens
        vectors = [] if body.prompt_embeds is None else [read_vectors(body.prompt_embeds)]
        self._ids: list[list[int]] = []
        self._given: list[str | list[int]] = []  # for the echo
        for each in given:
            ids = self._encode(each, None if body.truncate_prompt_tokens else served.max_model_len)
            kept = body.truncated(ids, served.max_model_len - sum(map(len, vectors)), self.params.max_tokens)
            prompt_length.check_count(sum(map(len, vectors)) + len(kept), "tokens", served.max_model_len)
            self._ids.append(kept)
            self._given.append(each if self._echo and len(kept) == len(ids) else kept)
        self.prompts = [[*vectors, *ids] for ids in self._ids] if vectors else list(self._ids)
        self.prompt_tokens = sum(sum(map(len, vectors)) + len(ids) for ids in self._ids)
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

    def events(self, index: int, delta: Delta) -> list[Json]:
        """An echo's logprobs come before the reply's, and are known only at its end. So such a choice is one event."""
        if not (self._prompt_only or (self._echo and self._top is not None)):
            return super().events(index, delta)
        return [self._chunk_of(self._finished_choice(index, self.results[index]))] if delta.result else []

    def _encode(self, prompt: Any, limit: int | None) -> list[int]:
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
            skip_special = self.params.skip_special_tokens
            self._offsets[index] = _Offsets(
                tokenizer.detokenizer(self._ids[index // self.n], skip_special=skip_special)
            )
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
