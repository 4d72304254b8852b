"""Any one part of a good body can be of the wrong kind, and the answer is still a refusal or a request."""

import contextlib
import copy
import pickle

import pytest

from specjax import SpecjaxError
from specjax.serve.anthropic.messages import Messages
from specjax.serve.openai.chat import Chat
from specjax.serve.openai.responses import Responses
from specjax.text.parsers.tool_formats import FORMATS
from tests.serve.scripted import served_with

WRONG = [None, 1, "", "x", True, [], [[]], [None], {}, {"type": []}, [{}]]
SCHEMA = {
    "properties": {
        "a": {"anyOf": [{"$ref": "#/$defs/A"}, {"type": ["string", "null"]}]},
        "b": {"type": "array", "items": {"enum": ["x"], "default": 1}},
    },
    "required": ["a"],
    "$defs": {"A": {"type": "object", "properties": {"next": {"const": "x"}}}},
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "x"}'}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": "so", "reasoning": "hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
        {"role": "assistant", "content": "<think>hm"},
    ],
    "continue_final_message": True,
    "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}],
    "tool_choice": "required",
}
RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "ok"},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": True}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}},
    "reasoning": {"effort": "high"},
    "include": ["reasoning.encrypted_content"],
}
MESSAGE = {
    "max_tokens": 9,
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "hm"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "ok"}]}],
        },
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "adaptive"},
    "chat_template_kwargs": {},
    "metadata": {"user_id": "u"},
    "stop_sequences": ["x"],
}


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    value = copy.copy(value)
    value[path[0]] = replaced(value[path[0]], path[1:], new)
    return value


@pytest.mark.parametrize(
    ("kind", "body", "parser"),
    [(Responses, RESPONSE, "hermes"), (Messages, MESSAGE, "hermes"), *((Chat, CHAT, name) for name in FORMATS)],
)
def test_a_part_of_the_wrong_kind_is_refused_or_harmless(kind, body, parser):
    served = served_with(tool_call_parser=parser)
    assert pickle.loads(pickle.dumps(kind(body, served).params)).grammar_kind
    reply = f"</think>{FORMATS[parser].write([('f', {'a': 'x', 'b': [1]})]) if parser != 'openai' else ''}"
    for path in paths(body):
        for wrong in WRONG:
            with contextlib.suppress(SpecjaxError):
                kind(replaced(body, path, wrong), served)._parser().push(reply, last=True)
