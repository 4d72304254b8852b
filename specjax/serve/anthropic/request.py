"""A body of `/v1/messages`, and the chat that it stands for."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from specjax.serve.chat.thinking import thinking_switch
from specjax.serve.chat.transcript import Transcript, image_part, text_part
from specjax.serve.json_object import ClosedObject, Json, JsonObject, Tagged, any_of, one_of, refusal
from specjax.serve.openai.protocol import EFFORTS, ONE_REPLY_FIELDS, ChatRequest
from specjax.serve.served import Served

_Content = Annotated[str | list[Any], any_of(str, list)]
_SHARED = ("model", "stream")
_INERT = ("cache_control", "service_tier", "inference_geo", "speed", "context_management")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Text(JsonObject):
    text: str


class _ImageBytes(JsonObject):
    media_type: str
    data: str


class _ImageUrl(JsonObject):
    url: str


class _Image(JsonObject):
    source: Json


class _Thinking(JsonObject):
    thinking: str


class _RedactedThinking(JsonObject):
    """Only Anthropic's models can read it."""


class _ToolUse(JsonObject):
    id: str
    name: str
    input: Json


class _ToolResult(JsonObject):
    tool_use_id: str
    content: _Content = ""
    is_error: bool = False


class _Message(JsonObject):
    role: Annotated[str, one_of("user", "assistant", "system")]
    content: _Content


class _Tool(JsonObject):
    type: Annotated[str, one_of("custom")] = "custom"
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None


class _ToolChoice(ClosedObject):
    type: Annotated[str, one_of(*_CHOICES, "tool")] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise refusal("tool_choice.name", 'is required with the type "tool", and goes with no other')
        return _CHOICES.get(self.type) or {"type": "function", "function": {"name": self.name}}


class _ThinkingOptions(ClosedObject):
    type: Annotated[str, one_of("enabled", "adaptive", "disabled")]
    budget_tokens: int | None = None
    display: Annotated[str, one_of("summarized", "omitted")] = "summarized"


class _Format(ClosedObject):
    type: Annotated[str, one_of("json_schema")]
    json_schema: Json = Field(alias="schema")


class _OutputOptions(ClosedObject):
    effort: Annotated[str, one_of(*EFFORTS)] | None = None
    format: _Format | None = None


class _Metadata(JsonObject):
    user_id: str | None = None


_SOURCES = Tagged({"base64": _ImageBytes, "url": _ImageUrl})
_SHOWN: dict[str, type[JsonObject]] = {"text": _Text, "image": _Image}
_BLOCKS = {
    "system": Tagged({"text": _Text}),
    "tool": Tagged(_SHOWN),
    "user": Tagged(_SHOWN | {"tool_result": _ToolResult}),
    "assistant": Tagged(
        {"text": _Text, "thinking": _Thinking, "redacted_thinking": _RedactedThinking, "tool_use": _ToolUse}
    ),
}


class CountRequest(ClosedObject):
    unchecked: ClassVar[Collection[str]] = {*_SHARED, *ONE_REPLY_FIELDS, *_INERT} - {"stop"}
    neutral: ClassVar[Mapping[str, Any]] = {"mcp_servers": []}

    messages: list[Any]
    system: _Content = ""
    tools: list[Any] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()
    output_format: _Format | None = None
    metadata: _Metadata = _Metadata()
    stop_sequences: list[Any] | None = None
    max_tokens: int | None = None
    thread: Any = None

    def as_chat(self, served: Served) -> ChatRequest:
        if self.thread is not None:  # at this code, Anthropic's client goes on with whole conversations
            problem = "needs stored messages, and this server stores none; send the whole conversation"
            raise refusal("thread", problem, "thread_unsupported_request")
        extra = self.model_extra or {}
        chat = {name: value for name, value in extra.items() if name in _SHARED or name in ONE_REPLY_FIELDS}
        messages = self._messages()
        tools = [_Tool.read(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]
        functions = [tool.model_dump(exclude={"type"}, exclude_unset=True) for tool in tools]
        chat |= {
            "messages": messages,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "user": self.metadata.user_id,
            "continue_final_message": messages[-1]["role"] == "assistant" or None,
        }
        if output := self.output_config.format or self.output_format:
            chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": output.json_schema}}
        return ChatRequest.read(chat | self._thinking(chat, served), context=served)

    def _thinking(self, chat: Json, served: Served) -> Json:
        """A model that never thinks is within any budget. One that can is asked not to, unless the request asks."""
        thinking = self.thinking
        effort = self.output_config.effort
        if thinking and (thinking.type == "enabled") != (thinking.budget_tokens is not None):
            raise refusal("thinking.budget_tokens", 'is required with the type "enabled", and goes with no other')
        if served.reasoning is None:
            return {}
        if thinking and thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        fields: Json = {"reasoning_effort": effort}
        if thinking:
            fields["include_reasoning"] = thinking.display != "omitted"
        if thinking and thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = thinking.budget_tokens
        switch = thinking_switch(served)
        given = chat.get("chat_template_kwargs", {})
        is_the_servers = switch in (served.settings.default_chat_template_kwargs or {}) and not thinking
        if switch and isinstance(given, dict) and not (effort or is_the_servers):
            fields["chat_template_kwargs"] = {switch: thinking is not None} | given
        return fields

    def _messages(self) -> list[Json]:
        if not self.messages:
            raise refusal("messages", "must not be empty")
        transcript = Transcript()
        if self.system:
            _add(transcript, "system", self.system, "system")
        for index, given in enumerate(self.messages):
            message = _Message.read(given, f"messages[{index}]")
            _add(transcript, message.role, message.content or "", f"messages[{index}].content")
        return transcript.messages


class MessagesRequest(CountRequest):
    max_tokens: int


def _add(transcript: Transcript, role: str, content: str | list[Any], where: str) -> None:
    for place, block in _blocks(role, content, where):
        match block:
            case _Thinking(thinking=text):
                transcript.think(text)
            case _RedactedThinking():
                transcript.think("")
            case _ToolUse():
                transcript.call(block.id, block.name, block.input)
            case _ToolResult():
                parts = [_part(each, inner) for inner, each in _blocks("tool", block.content, f"{place}.content")]
                transcript.result(block.tool_use_id, [text_part("Error:"), *parts] if block.is_error else parts)
            case _:
                transcript.say(role, [_part(block, place)])


def _blocks(role: str, content: str | list[Any], where: str) -> list[tuple[str, JsonObject]]:
    if isinstance(content, str):
        return [(where, _Text(text=content))]
    places = [f"{where}[{index}]" for index in range(len(content))]
    return [(place, _BLOCKS[role].read(block, place)) for place, block in zip(places, content, strict=True)]


def _part(block: Any, where: str) -> Json:
    if isinstance(block, _Text):
        return text_part(block.text)
    source: Any = _SOURCES.read(block.source, f"{where}.source")
    return image_part(source.url if isinstance(source, _ImageUrl) else f"data:{source.media_type};base64,{source.data}")
