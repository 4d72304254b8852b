"""The grammar of each format allows the calls that its parser reads, and no others."""

import json

import jsonschema
import pytest

from specjax.serve.chat.call_grammar import CallGrammar
from specjax.serve.chat.tools import read_tools
from specjax.serve.errors import ApiError
from specjax.serve.openai.protocol import ChatRequest
from specjax.text.parsers.pieces import joined
from specjax.text.parsers.reply import ReplyParser
from specjax.text.parsers.tool_formats import FORMATS
from tests.grammar_walks import accepts, compile_with, walks
from tests.serve.scripted import Script, call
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
    automaton = COMPILED("structural_tag", CallGrammar(tools, grammar, FORMATS[name]).structural_tag())
    one_a_turn = set() if FORMATS[name].opener else {"two"}
    assert {key for key, text in replies.items() if accepts(automaton, TOKENIZER, text)} == allowed - one_a_turn


TEXT = {"type": "string"}
RICH = {
    "type": "object",
    "properties": {
        "text": TEXT,
        "maybe": {"anyOf": [TEXT, {"type": "null"}]},
        "unit": {"anyOf": [{"enum": ["c", "1"]}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"type": ["string", "integer"]},
        "count": {"type": "integer", "minimum": 3},
        "tree": {"$ref": "#/$defs/Tree"},
    },
    "required": ["maybe", "count"],
    "additionalProperties": False,
    "$defs": {
        "Tree": {
            "type": "object",
            "properties": {"a": TEXT, "of": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}},
        }
    },
}
OPEN = {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1}
UNENFORCEABLE = {"properties": {"city": {"$ref": "#/$defs/Missing"}}, "required": ["city"]}


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_their_schemas(name):
    schemas = {"rich": RICH, "open": OPEN}
    functions = [{"name": tool, "parameters": schema, "strict": True} for tool, schema in schemas.items()]
    tools = tools_of(functions, name, tool_choice="required")
    automaton = COMPILED("structural_tag", CallGrammar(tools, {}, FORMATS[name]).structural_tag())
    called = set()
    for text in walks(automaton, TOKENIZER, 40):
        pieces = joined(ReplyParser(None, FORMATS[name], schemas).push(text, last=True))
        pieces = [piece for piece in pieces if piece.kind != "content" or name != "openai"]  # it may have a preamble
        assert pieces and [piece.kind for piece in pieces] == ["call", "arguments"] * (len(pieces) // 2), text
        for (_, tool), (_, arguments) in zip(pieces[::2], pieces[1::2], strict=True):
            jsonschema.validate(json.loads(arguments), schemas[tool])
            called.add(tool)
    assert called == schemas.keys()


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_plain_arguments_may_be_spelled_the_models_way(name):
    tools = tools_of([{"name": "f", "parameters": RICH}], name, tool_choice="required")
    automaton = COMPILED("structural_tag", CallGrammar(tools, {}, FORMATS[name]).structural_tag())
    arguments = {"text": 'a "b"\n', "maybe": None, "unit": "c", "count": 3, "tree": {"a": "x"}}
    arguments = dict(sorted(arguments.items())) if name == "gemma4" else arguments
    assert accepts(automaton, TOKENIZER, FORMATS[name].write([("f", arguments)]))


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
def test_a_schema_that_cannot_be_enforced_sinks_only_a_request_that_needs_it(name):
    script = Script(*[call("Oslo")] * 9, context=4096)
    huge = {"properties": {"a": {"enum": [f"{number}" * 50 for number in range(3000)]}}}

    async def run(clients):
        async def answer(bad, strict, **fields):
            functions = [
                {"name": "f", "parameters": SCHEMA, "strict": True},
                {"name": "bad", "parameters": bad, "strict": strict},
            ]
            tools = [{"type": "function", "function": function} for function in functions]
            body = {"messages": [{"role": "user", "content": "?"}], "tools": tools, **fields}
            response = await clients.http.post("/v1/chat/completions", json=body)
            return response.status, await response.text()

        for fields in ({}, {"tool_choice": "required"}):
            assert (await answer(UNENFORCEABLE, False, **fields))[0] == 200
            status, text = await answer(UNENFORCEABLE, True, **fields)
            assert status == 400 and "The parameters of bad cannot be enforced" in text
        assert (await answer(UNENFORCEABLE, True, tool_choice=ONLY_F["tools"][0]))[0] == 200
        if name == "hermes":  # it is over the limit on a grammar's length
            assert (await answer(huge, False, truncate_prompt_tokens=99))[0] == 200

    script.run(run, tool_call_parser=name)


def test_too_many_allowed_tools_are_refused_and_not_cut_short():
    f, g = ({"type": "function", "function": {"name": name}} for name in "fg")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [*[f] * 512, g]}}
    with pytest.raises(ApiError, match=r"allowed_tools\.tools may list at most 512"):
        tools_of([{"name": "f"}, {"name": "g"}], tool_choice=choice)
