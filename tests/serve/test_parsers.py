import itertools
import json
import re

import pytest

from specjax.serve.errors import ApiError
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.openai.tools import read_tools
from specjax.text.parsers.reasoning import ReasoningParser
from specjax.text.parsers.tool_formats import FORMATS, detect_format
from specjax.text.parsers.tool_parser import ToolCallParser

ARGS = r'{"q": "a\\\" } </tool_call> 日本\\", "in": {"x": [{}]}}'
HERMES = '<tool_call>\n{"name": "f", "arguments": ' + ARGS + "}\n</tool_call>"
LLAMA = '{"name": "f", "parameters": ' + ARGS + "}"


def cuts(text):
    """The text whole, in two at every place, and letter by letter; each piece says whether it is the last."""
    for pieces in [[text], *([text[:at], text[at:]] for at in range(len(text) + 1)), [*text, ""]]:
        yield [(piece, index == len(pieces) - 1) for index, piece in enumerate(pieces)]


def chat(**fields):
    return ChatRequest.read({"messages": [], **fields})


@pytest.mark.parametrize(
    ("said", "text", "reasoning", "content"),
    [
        ("", "\n<think>\na < b</thin\n\nc\n</think>\n\nd </think> ", "a < b</thin\n\nc", "d </think> "),
        ("", "<think>\n\n</think>\n\nd", "", "d"),
        ("", "<think>cut off </th", "cut off </th", ""),
        ("", " <thin> <think>a</think>", "", " <thin> <think>a</think>"),
        ("", " <th", "", " <th"),
        ("<think>", "\na\n</think>b", "a", "b"),
        ("<think>\nso far ", " a</think>b", " a", "b"),
        ("<think>a</think>It is", " <think>b", "", " <think>b"),
    ],
)
def test_reasoning_is_split_alike_wherever_the_reply_is_cut(said, text, reasoning, content):
    for pieces in cuts(text):
        parser = ReasoningParser(said)
        parts = [parser.push(piece, last=last) for piece, last in pieces]
        assert ["".join(part) for part in zip(*parts, strict=True)] == [reasoning, content]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"Let me <<see.\n{HERMES}\n{HERMES}\n", "Let me <<see.", [("f", ARGS)] * 2),
        ("hermes", f"<{HERMES} done", "< done", [("f", ARGS)]),
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "g"}</tool_call>', "", [("g", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "g"}</tool', "", [("g", "{}")]),
        ("hermes", HERMES[:46], "", [("f", ARGS[:7])]),
        ("hermes", '<tool_call>{"name": "h", "arguments": {}}</tool_call>', None, []),
        ("hermes", "<tool_call> no {a} <tool_call>{a}</tool_call> <tool", None, []),
        ("hermes", LLAMA, None, []),
        ("llama3_json", f" {LLAMA}; {LLAMA}", "", [("f", ARGS)] * 2),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", [("g", "{}")]),
        ("llama3_json", '{"name": "f", "age": {"years": 3}} ', None, []),
        ("llama3_json", f"Write {LLAMA}; then \n", None, []),
        ("llama3_json", '{"name": "f", "param', None, []),
    ],
)
def test_calls_are_found_alike_wherever_the_reply_is_cut(name, text, content, calls):
    for pieces in cuts(text):
        parser = ToolCallParser(FORMATS[name], {"f", "g"}, parallel=True)
        texts, deltas = zip(*(parser.push(piece, last=last) for piece, last in pieces), strict=True)
        found = []
        for delta in itertools.chain(*deltas):
            if "id" in delta:
                found.append((delta["function"]["name"], ""))
            function, arguments = found[delta["index"]]
            found[delta["index"]] = function, arguments + delta["function"]["arguments"]
        assert ("".join(texts), found) == (text if content is None else content, calls)


def test_arguments_stream_and_a_second_call_is_dropped_unless_calls_are_parallel():
    parser = ToolCallParser(FORMATS["hermes"], {"f"}, parallel=False)
    [first] = parser.push(HERMES[:46], last=False)[1]
    [rest] = parser.push(HERMES[46:] + HERMES, last=True)[1]
    assert (first["function"]["arguments"], rest) == (ARGS[:7], {"index": 0, "function": {"arguments": ARGS[7:]}})


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{{ '<tool_call>' }} \"parameters\": ", "hermes"),
        ("{{- '\"parameters\": ' }}", "llama3_json"),
        ("<tool_call>\n<function=f>", None),
        ("{{ messages }}", None),
    ],
)
def test_the_format_is_read_from_the_template(template, name):
    assert detect_format(template) is FORMATS.get(name)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("fields", "grammar", "allowed"),
    [
        ({"tool_choice": "required"}, {}, {"f", "g", "two"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {}, {"f", "g"}),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, {}, {"f"}),
        ({}, {}, {"f", "g", "two", "text", "number"}),
        ({}, {"json_schema": {"type": "integer"}}, {"f", "g", "two", "number"}),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f"}}]},
                }
            },
            {"choice": ["1", "12"]},
            {"f", "number"},
        ),
    ],
)
def test_the_grammar_allows_just_what_the_choice_does(name, fields, grammar, allowed):
    def call(function, arguments):
        text = json.dumps({"name": function, FORMATS[name].arguments_key: arguments})
        return f"<tool_call>\n{text}\n</tool_call>" if name == "hermes" else text

    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
    functions = [{"name": "f", "parameters": schema, "strict": True}, {"name": "g"}]
    tools = read_tools(chat(tools=[{"type": "function", "function": f} for f in functions], **fields), FORMATS[name])
    replies = {
        "f": call("f", {"on": True}),
        "g": call("g", {}),
        "two": call("g", {}) + "\n" + call("f", {"on": False}),
        "text": "a <<tool_<tool_call b\n<to",
        "number": "12",
        "wrong type": call("f", {"on": 1}),
        "wrong name": call("h", {}),
    }
    regex = re.compile(tools.regex(grammar))
    assert tools.enforced
    assert {key for key, text in replies.items() if regex.fullmatch(text)} == allowed - (
        set() if name == "hermes" else {"two"}
    )


def test_too_many_allowed_tools_are_refused_and_not_cut_short():
    f, g = ({"type": "function", "function": {"name": name}} for name in "fg")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [*[f] * 512, g]}}
    with pytest.raises(ApiError, match=r"allowed_tools\.tools may list at most 512"):
        read_tools(chat(tools=[f, g], tool_choice=choice), FORMATS["hermes"])
