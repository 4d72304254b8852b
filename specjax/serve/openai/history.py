"""A request's messages, as the model's template takes them. Whatever the server wrote, it takes back."""

import json
from typing import Annotated, Any

from pydantic import field_validator

from specjax.serve.openai.json_object import Json, JsonObject, one_of
from specjax.text.messages import for_template
from specjax.text.parsers.tool_formats import ToolFormat


class _Message(JsonObject):
    role: Annotated[str, one_of("system", "developer", "user", "assistant", "tool")]
    audio: Any = None
    function_call: Any = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("audio", "function_call")
    @classmethod
    def _unsupported(cls, _: Any) -> None:
        raise ValueError("is not supported by this server")


def read_messages(given: list[Any], template: str, tool_format: ToolFormat | None) -> list[Json]:
    messages = for_template([_message(message, f"messages[{index}]") for index, message in enumerate(given)])
    if tool_format is None:
        return messages
    if "tool_calls" not in template:
        return [_with_calls_as_text(message, tool_format) for message in messages]
    if not tool_format.opener:  # Llama 3 may write several calls, and its template takes one in a message
        return [part for message in messages for part in _one_for_each_call(message)]
    return messages


def _message(message: Any, where: str) -> Json:
    read = _Message.read(message, where)
    reasoning = read.reasoning if read.reasoning_content is None else read.reasoning_content
    return message | {"role": "system" if read.role == "developer" else read.role, "reasoning_content": reasoning}


def _with_calls_as_text(message: Json, tool_format: ToolFormat) -> Json:
    calls = [_written(call["function"], tool_format) for call in message.get("tool_calls", ())]
    if not calls:
        return message
    text = ("\n" if tool_format.opener else f"{tool_format.closer} ").join(calls)
    return message | {"content": f"{message['content']}\n{text}" if message["content"] else text, "tool_calls": None}


def _written(function: Json, tool_format: ToolFormat) -> str:
    call = json.dumps({"name": function["name"], tool_format.arguments_key: function["arguments"]}, ensure_ascii=False)
    return f"{tool_format.opener}\n{call}\n{tool_format.closer}" if tool_format.opener else call


def _one_for_each_call(message: Json) -> list[Json]:
    if "tool_calls" not in message:
        return [message]
    first, *others = message["tool_calls"]
    return [message | {"tool_calls": [first]}, *({"role": message["role"], "tool_calls": [call]} for call in others)]
