"""OpenAI's chat messages, in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.errors import RequestError

Message = Mapping[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hi"}'


def for_template(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies whose content is one string, and whose tool calls have their arguments parsed."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"A chat must be a list of one or more messages, such as [{_EXAMPLE}].")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} needs a 'role' that is a string, as in {_EXAMPLE}.")
    # Templates ask whether a key is there, so a null or an empty list of calls must not be.
    fields = {name: value for name, value in message.items() if value is not None}
    if calls := fields.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        fields["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    content = fields.get("content", "" if message["role"] == "assistant" else None)
    if isinstance(content, list | tuple):
        content = "\n".join(_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise RequestError(f"{where} needs a 'content' that is a string or a list of text parts, as in {_EXAMPLE}.")
    return fields | {"content": content}


def _text(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
        raise RequestError(f'{where} must be {{"type": "text", "text": "..."}}, as this model reads only text.')
    return part[kind]


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} needs a 'function' with a 'name'.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _parsed(arguments: str) -> Any:
    """A model may write broken JSON, or be cut short. Such arguments stay the string that they are."""
    try:
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()  # finds half of a surrogate pair
    except (ValueError, RecursionError):
        return arguments
    return value
