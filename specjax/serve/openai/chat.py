"""`/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specjax.serve.chat.conversation import ChatExchange
from specjax.serve.exchange import new_id
from specjax.serve.json_object import Json
from specjax.serve.openai import logprobs
from specjax.serve.openai.choices import ChoicesExchange
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.served import Served
from specjax.text.parsers.reply import ReplyParser

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result, TokenLogprob


class Chat(ChatExchange, ChoicesExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, value: Any, served: Served) -> None:
        super().__init__(ChatRequest.read(value, context=served), served)
        self._readers: dict[int, _Reader] = {}

    def first_events(self) -> list[Json]:
        """The role comes alone: OpenAI's client counts the logprobs of a choice's first chunk twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk_of({"index": index, **opening}) for index in range(self.n)]

    def _streamed_choice(self, index: int, delta: Delta) -> Json:
        if index not in self._readers:
            self._readers[index] = _Reader(self._parser(), self._shows_reasoning)
        reader = self._readers[index]
        return {
            "delta": reader.read(delta.text or "", last=delta.result is not None),
            "logprobs": self._logprobs(delta.logprobs),
            "finish_reason": delta.result and reader.finish_reason(delta.result),
        }

    def _whole_choice(self, index: int, result: Result) -> Json:
        reader = _Reader(self._parser(), self._shows_reasoning)
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        message |= reader.read(result.text or "", last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "message": message,
            "logprobs": self._logprobs(result.logprobs),
            "finish_reason": reader.finish_reason(result),
        }

    def _usage(self) -> Json:
        usage = super()._usage()
        usage["completion_tokens_details"]["reasoning_tokens"] = self._reasoning_tokens()
        return usage

    def _logprobs(self, entries: Sequence[TokenLogprob] | None) -> Json | None:
        return None if entries is None else logprobs.for_chat(entries, self._served.tokenizer)


class _Reader:
    """Turns one choice's text into the fields of a message."""

    def __init__(self, parser: ReplyParser, shows_reasoning: bool) -> None:
        self._parser = parser
        self._shows_reasoning = shows_reasoning
        self._calls = 0

    def read(self, text: str, *, last: bool) -> Json:
        texts = {"reasoning": "", "content": ""}
        calls: list[Json] = []
        for kind, piece in self._parser.push(text, last=last):
            if kind == "call":
                function = {"name": piece, "arguments": ""}
                calls.append({"index": self._calls, "id": new_id("call_"), "type": "function", "function": function})
                self._calls += 1
            elif kind != "arguments":
                texts[kind] += piece
            elif calls:
                calls[-1]["function"]["arguments"] += piece
            else:
                calls.append({"index": self._calls - 1, "function": {"arguments": piece}})
        fields: Json = {"tool_calls": calls} if calls else {}
        if texts["reasoning"] and self._shows_reasoning:
            fields["reasoning"] = fields["reasoning_content"] = texts["reasoning"]  # clients know one name or the other
        if texts["content"] or not calls:
            fields["content"] = texts["content"]
        return fields

    def finish_reason(self, result: Result) -> str:
        return "tool_calls" if self._calls and result.finish_reason == "stop" else result.finish_reason
