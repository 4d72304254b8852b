"""The grammar of each format allows the calls that its parser reads, and no others."""

import pytest

from specjax.serve.chat.call_grammar import grammar_for
from specjax.serve.chat.tools import read_tools
from specjax.serve.errors import ApiError
from specjax.serve.openai.protocol import ChatRequest
from specjax.text.parsers.tool_formats import FORMATS
from tests.grammar_walks import accepts, compile_with
from tests.tiny_tokenizers import byte_level

TOKENIZER = byte_level(260).backend_tokenizer
COMPILED = compile_with(TOKENIZER, 260)
SCHEMA = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
ONLY_F = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f"}}]}


def tools_of(functions, name="hermes", **fields):
    listed = [{"type": "function", "function": function} for function in functions]
    return read_tools(ChatRequest.read({"messages": [], "tools": listed, **fields}), FORMATS[name])


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "openai"])
@pytest.mark.parametrize(
    ("fields", "grammar", "allowed"),
    [
        ({"tool_choice": "required"}, {}, {"f", "g", "two"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {}, {"f", "g"}),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, {}, {"f"}),
        ({}, {}, {"f", "g", "two", "text", "number"}),
        ({}, {"json_schema": {"type": "integer"}}, {"f", "g", "two", "number"}),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": ONLY_F}}, {"choice": ["1", "12"]}, {"f", "number"}),
    ],
)
def test_the_grammar_allows_just_what_the_choice_does(name, fields, grammar, allowed):
    write = FORMATS[name].write
    tools = tools_of([{"name": "f", "parameters": SCHEMA, "strict": True}, {"name": "g"}], name, **fields)
    start = "\n" if name == "glm4" and not grammar else ""
    replies = {
        "f": write([("f", {"on": True})]),
        "g": write([("g", {})]),
        "two": write([("g", {}), ("f", {"on": False})]),
        "text": start + "a <<tool_<tool_call b\n<to",
        "number": start + "12",
        "wrong type": write([("f", {"on": 1})]),
        "wrong name": write([("h", {})]),
    }
    automaton = COMPILED("structural_tag", grammar_for(tools, grammar, FORMATS[name])["structural_tag"])
    one_a_turn = set() if FORMATS[name].opener else {"two"}
    assert {key for key, text in replies.items() if accepts(automaton, TOKENIZER, text)} == allowed - one_a_turn


def test_too_many_allowed_tools_are_refused_and_not_cut_short():
    f, g = ({"type": "function", "function": {"name": name}} for name in "fg")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [*[f] * 512, g]}}
    with pytest.raises(ApiError, match=r"allowed_tools\.tools may list at most 512"):
        tools_of([{"name": "f"}, {"name": "g"}], tool_choice=choice)
