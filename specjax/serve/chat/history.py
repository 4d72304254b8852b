"""A request's messages, as the model's template takes them. Whatever the server wrote, it takes back."""

import hashlib
import json
import re
from typing import Annotated, Any

from pydantic import field_validator

from specjax.serve.json_object import Json, JsonObject, one_of
from specjax.text.messages import for_template
from specjax.text.parsers.calls.base import ToolFormat
from specjax.text.parsers.tool_formats import FORMATS

_MISTRAL_ID = re.compile("[a-zA-Z0-9]{9}")
_TOOLS_OF_A_MESSAGE = re.compile(r"""(message|item)\[['"]tools['"]\]""")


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
    if tool_format == FORMATS["glm4"] and "tool_calls" not in template:
        return [part for message in messages for part in _for_glm(message)]
    if "tool_calls" not in template:
        return [_with_calls_as_text(message, tool_format) for message in messages]
    if tool_format.frames_replies:
        return _for_harmony(messages)
    if tool_format in (FORMATS["mistral"], FORMATS["mistral_args"]):
        return [_with_mistral_ids(message) for message in messages]
    if tool_format == FORMATS["llama3_json"]:  # it may write several calls, and its template takes one in a message
        return [part for message in messages for part in _one_for_each_call(message)]
    return messages


def with_tools_listed(
    messages: list[Json], tools: list[Json] | None, template: str, tool_format: ToolFormat | None
) -> tuple[list[Json], list[Json] | None]:
    """The messages and the tools to give a template. Phi's and GLM-4's find their tools in the system message."""
    if not tools:
        return messages, None
    if tool_format == FORMATS["openai"]:
        tools = [tool | {"function": _function_for_harmony(tool["function"])} for tool in tools]
    if not _TOOLS_OF_A_MESSAGE.search(template):
        return messages, tools
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": tools if tool_format == FORMATS["glm4"] else functions}, *messages[1:]], None


def _function_for_harmony(function: Json) -> Json:
    """Its template fails on a tool with no description, and on a choice whose default is not a string."""

    def shown(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema)
        return schema | {"default": _as_text(schema["default"])} if is_choice and "default" in schema else schema

    parameters = function.get("parameters") or {}
    if isinstance(properties := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {name: shown(schema) for name, schema in properties.items()}}
    return function | {"description": function.get("description") or "", "parameters": parameters}


def _message(message: Any, where: str) -> Json:
    read = _Message.read(message, where)
    reasoning = read.reasoning if read.reasoning_content is None else read.reasoning_content
    return message | {"role": "system" if read.role == "developer" else read.role, "reasoning_content": reasoning}


def _with_calls_as_text(message: Json, tool_format: ToolFormat) -> Json:
    if "tool_calls" not in message:
        return message
    text = tool_format.write(
        [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    )
    return message | {"content": f"{message['content']}\n{text}" if message["content"] else text, "tool_calls": None}


def _for_glm(message: Json) -> list[Json]:
    """A call is a message of its own, with its tool's name as `metadata`."""
    if message["role"] == "tool":
        return [message | {"role": "observation"}]
    calls = [
        {"role": "assistant", "metadata": function["name"], "content": _as_text(function["arguments"])}
        for function in (call["function"] for call in message.get("tool_calls", ()))
    ]
    return [message | {"tool_calls": None}, *calls] if message["content"] or not calls else calls


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _for_harmony(messages: list[Json]) -> list[Json]:
    """Its template shows one call of a message, and takes a result for the last call's. So each follows its own."""
    ordered: list[Json] = []
    waiting: dict[Any, Json] = {}  # calls that have had no result, by id
    words: Json = {}  # what came before them
    for message in messages:
        if message["role"] == "tool":
            own = repr(message.get("tool_call_id"))
            if waiting:
                ordered.append(waiting.pop(own if own in waiting else next(iter(waiting))) | words)
                words = {}
            ordered.append(message)
            continue
        ordered += _led_by(words, list(waiting.values()))
        thought = message.get("reasoning_content")
        if "tool_calls" in message:  # beside a call it takes reasoning or content, and refuses both
            words = {"content": "\n".join(filter(None, [thought, message["content"]]))}
            waiting = {}
            for index, call in enumerate(message["tool_calls"]):
                key = repr(call.get("id"))
                waiting[index if key in waiting else key] = {"role": "assistant", "tool_calls": [call]}
        else:
            ordered.append(message | {"thinking": thought})
            waiting = {}
    return ordered + _led_by(words, list(waiting.values()))


def _led_by(words: Json, calls: list[Json]) -> list[Json]:
    return [calls[0] | words, *calls[1:]] if calls else []


def _with_mistral_ids(message: Json) -> Json:
    """Its templates take only nine letters and digits."""

    def short(given: Any) -> str:
        return (
            str(given) if _MISTRAL_ID.fullmatch(str(given)) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        )

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def _one_for_each_call(message: Json) -> list[Json]:
    if "tool_calls" not in message:
        return [message]
    first, *others = message["tool_calls"]
    return [message | {"tool_calls": [first]}, *({"role": message["role"], "tool_calls": [call]} for call in others)]
