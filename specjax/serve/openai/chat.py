"""`/v1/chat/completions`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specjax.engine.params.sampling import GRAMMARS, SamplingParams
from specjax.serve.exchange import Exchange
from specjax.serve.openai import logprobs
from specjax.serve.openai.history import read_messages
from specjax.serve.openai.json_object import Json, refusal
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.openai.tools import read_tools
from specjax.serve.served import Served
from specjax.text import prompt_length
from specjax.text.parsers.reasoning import CLOSER, OPENER, ReasoningParser
from specjax.text.parsers.tool_parser import ToolCallParser

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result, TokenLogprob

_CLOSING = f"\n{CLOSER}\n\n"
_TAIL = 16  # tokens: enough for an opening tag that is spelled out, and the line breaks after it


class Chat(Exchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, value: Any, served: Served) -> None:
        body = ChatRequest.read(value, context=served)
        super().__init__(body, served)
        self._messages = body.messages
        self._tools = read_tools(body, served.tool_format)
        self._template_kwargs = _template_kwargs(body)
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        self._controls |= {"max_tokens": max_tokens, "logprobs": body.top_logprobs if body.logprobs else None}
        self._add_special_tokens = body.add_special_tokens
        self._said = ""  # the start of the reply, where the prompt holds it
        self._readers: dict[int, _Reader] = {}

    @property
    def needs_grammar(self) -> bool:
        return super().needs_grammar or bool(self._tools and self._tools.enforced)

    def first_chunks(self) -> list[Json]:
        """The role comes alone: OpenAI's client counts the logprobs of a choice's first chunk twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk_of({"index": index, **opening}) for index in range(self.n)]

    def _params(self) -> SamplingParams:
        params = SamplingParams(**self._controls).with_defaults(self._served.chat_defaults)
        if not (self._tools and self.needs_grammar):
            return dataclasses.replace(params)  # sets every field, so that the engine's defaults set none
        own = {name: self._controls[name] for name in GRAMMARS if name in self._controls}
        return dataclasses.replace(params, json_schema=None, choice=None, regex=self._tools.regex(own))

    def _encode(self) -> list[list[int]]:
        tokenizer = self._served.tokenizer
        limit = self._served.max_model_len
        prompt_length.check_count(len(self._messages), "messages", limit)
        messages = read_messages(self._messages, tokenizer.chat_template or "", self._served.tool_format)
        tools = self._tools.shown if self._tools else None
        ids = tokenizer.chat_ids(
            messages, tools, self._template_kwargs, add_special_tokens=self._add_special_tokens, limit=limit
        )
        if self._template_kwargs.get("continue_final_message"):
            self._said = messages[-1].get("content", "") if messages[-1]["role"] == "assistant" else ""
        elif tokenizer.backend.decode(ids[-_TAIL:], skip_special_tokens=False).rstrip().endswith(OPENER):
            self._said = OPENER
        reasoning = self._reader().reasoning
        if reasoning and reasoning.is_open and (super().needs_grammar or (self._tools and self._tools.required)):
            # The grammar holds from the first token, so the model could never close the reasoning itself.
            ids += tokenizer.encode(_CLOSING, add_special_tokens=False)
            self._said += _CLOSING
        return [ids]

    def _streamed_choice(self, index: int, delta: Delta) -> Json:
        if index not in self._readers:
            self._readers[index] = self._reader()
        reader = self._readers[index]
        return {
            "delta": reader.read(delta.text or "", last=delta.result is not None),
            "logprobs": self._logprobs(delta.logprobs),
            "finish_reason": delta.result and reader.finish_reason(delta.result),
        }

    def _whole_choice(self, index: int, result: Result) -> Json:
        reader = self._reader()
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        message |= reader.read(result.text or "", last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "message": message,
            "logprobs": self._logprobs(result.logprobs),
            "finish_reason": reader.finish_reason(result),
        }

    def _reader(self) -> _Reader:
        reasoning = ReasoningParser(self._said) if self._served.reasons else None
        return _Reader(reasoning, self._tools.parser() if self._tools else None)

    def _logprobs(self, entries: Sequence[TokenLogprob] | None) -> Json | None:
        return None if entries is None else logprobs.for_chat(entries, self._served.tokenizer)


@dataclasses.dataclass
class _Reader:
    """Turns one choice's text into the fields of a message."""

    reasoning: ReasoningParser | None
    tools: ToolCallParser | None

    def read(self, text: str, *, last: bool) -> Json:
        fields: Json = {}
        if self.reasoning:
            thought, text = self.reasoning.push(text, last=last)
            if thought:
                fields["reasoning"] = fields["reasoning_content"] = thought  # clients know one name or the other
        if self.tools:
            text, calls = self.tools.push(text, last=last)
            if calls:
                fields["tool_calls"] = calls
        return fields | {"content": text} if text or "tool_calls" not in fields else fields

    def finish_reason(self, result: Result) -> str:
        called = self.tools and self.tools.calls and result.finish_reason == "stop"
        return "tool_calls" if called else result.finish_reason


def _template_kwargs(body: ChatRequest) -> Json:
    taken = body.chat_template_kwargs.keys() & {"self", "messages", "tools"}
    if taken:
        raise refusal("chat_template_kwargs", f"cannot set {min(taken)}")
    options = body.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
    return body.chat_template_kwargs | options
