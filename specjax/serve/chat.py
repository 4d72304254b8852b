"""`/v1/chat/completions`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specjax.engine.params import SamplingParams
from specjax.serve import logprobs
from specjax.serve.controls import GRAMMARS
from specjax.serve.exchange import INERT, NEUTRAL, Exchange, Json
from specjax.serve.fields import Fields
from specjax.serve.reasoning import CLOSER, OPENER, ReasoningParser
from specjax.serve.served import Served
from specjax.serve.tool_parser import ToolCallParser
from specjax.serve.tools import read_tools

if TYPE_CHECKING:
    from specjax.engine.results import Delta, Result, TokenLogprob

_NEUTRAL = NEUTRAL | {
    "modalities": ["text"],
    "verbosity": "medium",
    "echo": False,
    "add_special_tokens": False,
    "include_reasoning": True,
}
_TAIL = 16  # tokens: enough for an opening tag that is spelled out, and the line breaks after it


class Chat(Exchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Fields, served: Served) -> None:
        super().__init__(fields, served)
        self._messages = fields.need("messages", list)
        self._tools = read_tools(fields, served.tool_format)
        self._template_kwargs = _template_kwargs(fields)
        max_tokens = fields.take("max_completion_tokens", int, default=fields.take("max_tokens", int))
        self._controls = served.chat_defaults | self._controls | {"max_tokens": max_tokens, "logprobs": _top(fields)}
        fields.finish(INERT, _NEUTRAL)
        self._thinking = False  # whether the prompt has opened the reasoning
        self._readers: dict[int, _Reader] = {}

    @property
    def needs_grammar(self) -> bool:
        return super().needs_grammar or bool(self._tools and self._tools.enforced)

    def first_chunks(self) -> list[Json]:
        """The role comes alone: OpenAI's client counts the logprobs of a choice's first chunk twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk_of({"index": index, **opening}) for index in range(self.n)]

    def _params(self) -> SamplingParams:
        params = SamplingParams(**self._controls)
        if not (self._tools and self.needs_grammar):
            return params
        own = {name: self._controls[name] for name in GRAMMARS if name in self._controls}
        return dataclasses.replace(params, json_schema=None, choice=None, regex=self._tools.regex(own))

    def _encode(self) -> list[list[int]]:
        tokenizer = self._served.tokenizer
        messages = [_message(message, f"messages[{index}]") for index, message in enumerate(self._messages)]
        ids = tokenizer.encode_chat(messages, tools=self._tools.shown if self._tools else None, **self._template_kwargs)
        self._thinking = self._served.reasons and tokenizer.backend.decode(ids[-_TAIL:]).rstrip().endswith(OPENER)
        if self._thinking and (super().needs_grammar or (self._tools and self._tools.required)):
            # The grammar holds from the first token, so the model could never close the reasoning itself.
            ids += tokenizer.backend.encode(f"\n{CLOSER}\n\n", add_special_tokens=False).ids
            self._thinking = False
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
        reasoning = ReasoningParser(opened=self._thinking) if self._served.reasons else None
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


def _message(message: Any, where: str) -> Json:
    fields = Fields(message, where)
    role = fields.one_of("role", "system", "developer", "user", "assistant", "tool")
    for name in ("audio", "function_call"):
        if fields.take(name) is not None:
            raise fields.error(name, "is not supported by this server")
    reasoning = fields.take("reasoning_content", str, default=fields.take("reasoning", str))
    return message | {"role": "system" if role == "developer" else role, "reasoning_content": reasoning}


def _template_kwargs(fields: Fields) -> Json:
    kwargs = fields.take("chat_template_kwargs", dict, default={})
    if taken := kwargs.keys() & {"self", "messages", "tools"}:
        raise fields.error("chat_template_kwargs", f"cannot set {min(taken)}")
    options = {name: fields.take(name, bool) for name in ("add_generation_prompt", "continue_final_message")}
    return kwargs | {name: value for name, value in options.items() if value is not None}


def _top(fields: Fields) -> int | None:
    wanted, top = fields.take("logprobs", bool), fields.take("top_logprobs", int, default=0)
    if top and not wanted:
        raise fields.error("top_logprobs", "needs logprobs to be true")
    return top if wanted else None
