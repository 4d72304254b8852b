import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

from specjax.text.parsers import reasoning
from specjax.text.parsers.calls.declared import DeclaredCalls
from specjax.text.parsers.pieces import joined
from specjax.text.parsers.reply import ReplyParser
from specjax.text.parsers.tool_formats import FORMATS, detect_format

ARGS = r'{"q": "a\\\" } </tool_call> 日本\\", "in": {"x": [{}]}}'
CALL = '{"name": "f", "arguments": ' + ARGS + "}"
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
LLAMA = '{"name": "f", "parameters": ' + ARGS + "}"
PROPERTIES = {
    "q": {"type": "string"},
    "n": {"type": "integer"},
    "on": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "day": {"type": "string", "format": "date"},
    "in": {"$ref": "#/$defs/In"},
}
TOOLS = {"f": {"properties": PROPERTIES, "$defs": {"In": {"type": "object"}}}, "g": {}}
THINK = reasoning.FORMATS["think"]
Q = '<|"|>'


def xml(**values):
    parameters = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def parsed(parts, thoughts=None, name=None, **options):
    parser = ReplyParser(thoughts, FORMATS.get(name), TOOLS, **options)
    return joined(piece for at, part in enumerate(parts, 1) for piece in parser.push(part, last=at == len(parts)))


def at_every_cut(text, *arguments, **options):
    """The pieces of the whole text, once they are the same with it cut in two anywhere, and letter by letter."""
    whole = parsed([text], *arguments, **options)
    for parts in [*([text[:at], text[at:]] for at in range(len(text) + 1)), [*text, ""]]:
        assert parsed(parts, *arguments, **options) == whole
    return whole


def texts(pieces, kind):
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def calls_in(pieces):
    after = [*pieces[1:], ("content", "")]
    pairs = zip(pieces, after, strict=False)
    return [(piece.text, text if kind == "arguments" else "") for piece, (kind, text) in pairs if piece.kind == "call"]


@pytest.mark.parametrize(
    ("said", "text", "thought", "content"),
    [
        ("", "\n<think>\na < b</thin\n\nc\n</think>\n\nd </think> ", "a < b</thin\n\nc", "d </think> "),
        ("", "<think>\n\n</think>\n\nd", "", "d"),
        ("", "<think>cut off </th", "cut off </th", ""),
        ("", " <thin> <think>a</think>", "", " <thin> <think>a</think>"),
        ("", " <th", "", " <th"),
        ("<think>", "\na\n</think>b", "a", "b"),
        ("<think>\nso far ", " a</think>b", " a", "b"),
        ("<think>a</think>It is", " <think>b", "", " <think>b"),
        ("It is <tool ", "odd", "", "odd"),
        ("It is <tool", "box>", "", "box>"),
    ],
)
@pytest.mark.parametrize("name", [None, "hermes"])
def test_reasoning_is_split_alike_wherever_the_reply_is_cut(name, said, text, thought, content):
    pieces = at_every_cut(text, THINK, name, said=said)
    assert (texts(pieces, "reasoning"), texts(pieces, "content")) == (thought, content)


@pytest.mark.parametrize(
    ("name", "text"), [("mistral", "[THINK]a[/THINK]b"), ("gemma4", "<|channel>thought\na\n<channel|>b")]
)
def test_other_families_have_their_own_tags(name, text):
    assert at_every_cut(text, reasoning.FORMATS[name]) == [("reasoning", "a"), ("content", "b")]
    assert reasoning.detect_reasoning(text) == name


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
        ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {CALL}]', "", [("f", ARGS)] * 2),
        ("mistral", "[TOOL_CALLS][1] and [so]", None, []),
        (
            "mistral_args",
            f"So[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[CALL_ID]a[ARGS]{{}}",
            "So",
            [("f", ARGS), ("g", "{}")],
        ),
        ("mistral_args", "[TOOL_CALLS]fg[ARGS]{}", None, []),
        ("granite", f"<|tool_call|>[{CALL}]", "", [("f", ARGS)]),
        ("phi4_mini_json", f"<|tool_call|>[{CALL}]<|/tool_call|>", "", [("f", ARGS)]),
        ("nemotron_json", f"So\n\n<TOOLCALL>[{CALL}]</TOOLCALL>\n", "So", [("f", ARGS)]),
        ("glm4", f"f\n{ARGS}\ng\n{{}}", "", [("f", ARGS), ("g", "{}")]),
        ("glm4", "\nf\nis a letter", None, []),
        ("qwen3_coder", "So\n\n" + xml(q=' 1\n"<a>\n', n="1"), "So", [("f", r'{"q": " 1\n\"<a>\n", "n": 1}')]),
        ("qwen3_coder", xml(q="1", on="True", maybe="None"), "", [("f", '{"q": "1", "on": true, "maybe": null}')]),
        ("qwen3_coder", xml(maybe="12", day="2024", n="x"), "", [("f", '{"maybe": "12", "day": "2024", "n": "x"}')]),
        ("qwen3_coder", xml(**{"in": '{"a": [1]}', "new": "NaN"}), "", [("f", '{"in": {"a": [1]}, "new": "NaN"}')]),
        ("qwen3_coder", f"{xml()}\n{xml(q='abc')[:-40]}", "", [("f", "{}"), ("f", '{"q": "a')]),
        ("qwen3_coder", "<tool_call>\n<function=h>\n</function>\n</tool_call>", None, []),
        (
            "gemma4",
            f'<|tool_call>call:f{{in:{{x:[{Q}a:b{Q},-1.5,None]}},on:true,q:{Q}"}}\n{Q}}}<tool_call|>',
            "",
            [("f", r'{"in": {"x": ["a:b", -1.5, null]}, "on": true, "q": "\"}\n"}')],
        ),
        ("gemma4", f"<|tool_call>call:f{ARGS}<tool_call|>", "", [("f", ARGS)]),
        ("gemma4", "<|tool_call>call:h{}<tool_call|>", None, []),
        (
            "functiongemma",
            "<start_function_call>call:f{q:<escape>a<escape>}<end_function_call>",
            "",
            [("f", '{"q": "a"}')],
        ),
        ("openai", f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGS}", "", [("f", ARGS)]),
        ("openai", " to=functions.g<|channel|>commentary json<|message|>{}", "", [("g", "{}")]),
        ("openai", "<|channel|>final<|message|>a <|b ", "a <|b ", []),
        ("openai", "<|channel|>fin", "", []),
        ("openai", "no header", None, []),
    ],
)
def test_calls_are_found_alike_wherever_the_reply_is_cut(name, text, content, calls):
    pieces = at_every_cut(text, None, name)
    assert (texts(pieces, "content"), calls_in(pieces)) == (text if content is None else content, calls)


def test_harmony_has_reasoning_a_preamble_and_a_call_as_messages():
    messages = ["analysis<|message|>hm", "commentary<|message|>Wait.", "commentary to=functions.g<|message|>{}"]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{message}" for message in messages)
    expected = [("reasoning", "hm"), ("content", "Wait."), ("call", "g"), ("arguments", "{}")]
    assert at_every_cut(text, reasoning.HARMONY, "openai") == expected


def test_arguments_stream_and_a_second_call_is_dropped_unless_calls_are_parallel():
    parser = ReplyParser(None, FORMATS["hermes"], TOOLS, parallel=False)
    assert parser.push(HERMES[:46], last=False) == [("call", "f"), ("arguments", ARGS[:7])]
    assert parser.push(HERMES[46:] + HERMES, last=True) == [("arguments", ARGS[7:])]


def test_a_call_that_the_prompt_began_is_given_whole_and_one_that_it_ended_is_not():
    assert calls_in(at_every_cut(HERMES[46:], None, "hermes", said=HERMES[:46])) == [("f", ARGS)]
    assert at_every_cut(" ok", None, "hermes", said=HERMES) == [("content", " ok")]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("So <a>f:{}</a><a>g:{}</a> ok", "So ok", [("f", "{}"), ("g", "{}")]),
        ('<a>f:{"n": "1"}</a>', "", [("f", '{"n": 1}')]),
        ("So <a>h:{}</a> ok", None, []),
        ("So <a>f:{</a> ok", None, []),
        ('So <a>f:{"n', None, []),
    ],
)
def test_a_tokenizers_own_response_template_is_read_by_transformers(monkeypatch, text, content, calls):
    field = {"open_pattern": r"<a>(?P<name>\w):", "close": "</a>", "content": "json", "repeats": True} | _AS_A_CALL
    template = {"start_anchor": "?", "fields": {"tool_calls": field, "content": {"content": "text"}}}
    monkeypatch.setitem(FORMATS, "declared", DeclaredCalls(template))
    pieces = at_every_cut(text, None, "declared")
    assert (texts(pieces, "content"), calls_in(pieces)) == (text if content is None else content, calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_reply_parses_alike_in_any_parts(name):
    rng = random.Random(0)
    if name == "openai":
        sound = f"<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|message|>{ARGS}"
    else:
        before = "<think>a</think>b " if FORMATS[name].opener else ""
        sound = before + FORMATS[name].write([("f", json.loads(ARGS)), ("g", {})])
    for _ in range(300):
        cuts = sorted(rng.randrange(len(sound) + 1) for _ in range(4))
        parts = [sound[: cuts[0]], sound[cuts[1] : cuts[3]], rng.choice('{}[]"\\<,: \n'), sound[cuts[2] :]]
        whole = parsed(["".join(parts)], THINK, name)
        assert parsed(parts, THINK, name) == parsed([*"".join(parts), ""], THINK, name) == whole


_WORDS = st.text("ab 日\\\"'{}[],:\n", max_size=6).map(str.strip)
_VALUES = st.recursive(
    _WORDS | st.integers() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=6,
)
_ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"q": _WORDS, "n": st.integers(), "on": st.booleans(), "in": st.dictionaries(st.just("x"), _VALUES)}
)
# The same syntaxes, in the terms of transformers' parser.
_AS_A_CALL = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_THEIRS = {
    "gemma4": {
        "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [[Q, Q]]},
    },
    "qwen3_coder": {
        "open_pattern": r"<tool_call>\n<function=(?P<name>\w+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
    },
}


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "openai"])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(arguments=_ARGUMENTS)
def test_what_is_written_is_read_back_and_as_transformers_reads_it(name, arguments):
    text = FORMATS[name].write([("f", arguments), ("g", {})])
    pieces = parsed([text], None, name)
    assert [(called, json.loads(given)) for called, given in calls_in(pieces)] == [("f", arguments), ("g", {})]
    assert not texts(pieces, "content")
    if name in _THEIRS:
        template = {"start_anchor": "?", "fields": {"tool_calls": _THEIRS[name] | _AS_A_CALL | {"repeats": True}}}
        tools = [{"name": "f", "parameters": {"properties": PROPERTIES | {"in": {"type": "object"}}}}]
        [theirs, _] = parse_response(text, template, prefix="", tools=tools)["tool_calls"]
        assert theirs["function"] == {"name": "f", "arguments": arguments}


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{{ '<tool_call>' }} \"parameters\": ", "hermes"),
        ("{{- '\"parameters\": ' }}", "llama3_json"),
        ("<tool_call>\n<function=f>\n<parameter=a>", "qwen3_coder"),
        ("<tool_call>f<arg_key>", None),
        ("<function=f>{}</function>", None),
        ("[TOOL_CALLS][", "mistral"),
        ("[TOOL_CALLS]f[ARGS]", "mistral_args"),
        ("<|channel>thought <|tool_call>call:", "gemma4"),
        ("<|channel|>commentary <|call|>", "openai"),
        ("{{ messages }}", None),
    ],
)
def test_the_format_is_read_from_the_template(template, name):
    assert detect_format(template) == name
