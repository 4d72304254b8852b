"""A body of `/v1/responses`, and the chat that it stands for."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from specjax.serve.chat.transcript import Transcript, image_part, text_part
from specjax.serve.json_object import ClosedObject, Json, JsonObject, Tagged, any_of, one_of, refusal
from specjax.serve.openai.protocol import EFFORTS, INERT, ONE_REPLY_FIELDS, ChatRequest
from specjax.serve.served import Served

_Content = Annotated[str | list[Any], any_of(str, list)]
_SHARED = ("model", "stream", "parallel_tool_calls", "user", "safety_identifier", "prompt_cache_key")


class _Text(JsonObject):
    text: str


class _Refusal(JsonObject):
    refusal: str


class _Image(JsonObject):
    image_url: str


class _Message(JsonObject):
    role: Annotated[str, one_of("system", "developer", "user", "assistant")]
    content: _Content


class _Reasoning(JsonObject):
    content: list[_Text] = Field(default_factory=list)
    summary: list[_Text] = Field(default_factory=list)


class _Call(JsonObject):
    call_id: str
    name: str
    arguments: str


class _CallOutput(JsonObject):
    call_id: str
    output: _Content


class _Function(JsonObject):
    type: Annotated[str, one_of("function")]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_unset=True)}


class _AllowedTools(JsonObject):
    mode: str
    tools: list[Any]


class _Format(ClosedObject):
    unchecked = ("name", "description", "strict")

    type: Annotated[str, one_of("text", "json_object", "json_schema")] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")

    def for_chat(self) -> Json:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise refusal("text.format.schema", 'is required with the type "json_schema", and goes with no other')
        named = {} if self.json_schema is None else {"json_schema": {"schema": self.json_schema}}
        return {"type": self.type, **named}


class _TextOptions(ClosedObject):
    neutral: ClassVar[Mapping[str, Any]] = {"verbosity": "medium"}

    format: _Format = _Format()


class _ReasoningOptions(ClosedObject):
    unchecked = ("summary", "generate_summary")  # the reasoning itself is in the reply
    neutral: ClassVar[Mapping[str, Any]] = {"context": "auto", "mode": "standard"}

    effort: Annotated[str, one_of(*EFFORTS)] | None = None


_ITEMS = Tagged(
    {"message": _Message, "reasoning": _Reasoning, "function_call": _Call, "function_call_output": _CallOutput},
    default="message",
)
_PARTS = Tagged({"input_text": _Text, "output_text": _Text, "refusal": _Refusal, "input_image": _Image})


class ResponsesRequest(ClosedObject):
    unchecked: ClassVar[Collection[str]] = {*_SHARED, *ONE_REPLY_FIELDS, *INERT, "stream_options", "client_metadata"}
    neutral: ClassVar[Mapping[str, Any]] = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    previous_response_id: Any = None
    conversation: Any = None
    input: _Content
    instructions: str | None = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Annotated[str | Json, any_of(str, dict)] = "auto"
    max_output_tokens: int | None = None
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    # Reasoning comes back in the clear, and is read from there.
    include: list[Annotated[str, one_of("reasoning.encrypted_content")]] = Field(default_factory=list, fail_fast=True)

    @field_validator("previous_response_id", "conversation")
    @classmethod
    def _stateless(cls, _: Any) -> None:
        raise ValueError("needs stored responses, and this server stores none; send the whole conversation as input")

    def as_chat(self, served: Served) -> ChatRequest:
        extra = self.model_extra or {}
        chat = {name: value for name, value in extra.items() if name in _SHARED or name in ONE_REPLY_FIELDS}
        chat |= {
            "messages": self._messages(),
            "tools": [tool.for_chat() for tool in _functions(self.tools, "tools")],
            "tool_choice": self._tool_choice(),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format.for_chat(),
        }
        return ChatRequest.read(chat, context=served)

    def echo(self) -> Json:
        """The fields that a response repeats."""
        extra = self.model_extra or {}
        text_format = {"type": "text"} | self.text.format.model_dump(by_alias=True, exclude_unset=True)
        return {
            "instructions": self.instructions,
            "tools": [tool.model_dump() for tool in _functions(self.tools, "tools")],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": extra.get("parallel_tool_calls", True),
            "max_output_tokens": self.max_output_tokens,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": text_format},
            "metadata": extra.get("metadata", {}),
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", [text_part(self.instructions)])
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not items:
            raise refusal("input", "must not be empty")
        for index, given in enumerate(items):
            where = f"input[{index}]"
            match _ITEMS.read(given, where):
                case _Message(role=role, content=content):
                    transcript.say("system" if role == "developer" else role, _parts(content, f"{where}.content"))
                case _Reasoning(content=content, summary=summary):
                    transcript.think("\n".join(part.text for part in content or summary))
                case _Call(call_id=call_id, name=name, arguments=arguments):
                    transcript.call(call_id, name, arguments)
                case _CallOutput(call_id=call_id, output=output):
                    transcript.result(call_id, _parts(output, f"{where}.output"))
        return transcript.messages

    def _tool_choice(self) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            return _Function.read(choice, "tool_choice").for_chat()
        allowed = _AllowedTools.read(choice, "tool_choice")
        tools = [tool.for_chat() for tool in _functions(allowed.tools, "tool_choice.tools")]
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}


def _functions(tools: list[Any], where: str) -> list[_Function]:
    return [_Function.read(tool, f"{where}[{index}]") for index, tool in enumerate(tools)]


def _parts(content: str | list[Any], where: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for index, given in enumerate(content):
        match _PARTS.read(given, f"{where}[{index}]"):
            case _Text(text=text) | _Refusal(refusal=text):
                parts.append(text_part(text))
            case _Image(image_url=url):
                parts.append(image_part(url))
    return parts
