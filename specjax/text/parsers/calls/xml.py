"""A call has a tag for each argument, and strings have no quotes: Qwen3-Coder, Qwen3.5 and Nemotron 3."""

import dataclasses
import json
from typing import Any

import pydantic_core

from specjax.text.parsers.calls.base import Schema, Schemas, TaggedCalls, begin_call, json_arguments
from specjax.text.parsers.calls.properties import Value, can_be_split
from specjax.text.parsers.pattern import (
    ArgumentsOf,
    Chain,
    Either,
    Pattern,
    Regex,
    Repeat,
    TextThrough,
    optional,
    separated,
)
from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner

_VALUE_END = "</parameter>"
_VALUE_ENDS = (f"\n{_VALUE_END}", _VALUE_END)
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates write them


@dataclasses.dataclass(frozen=True)
class XmlCalls(TaggedCalls):
    def write(self, calls: list[tuple[str, Any]]) -> str:
        return "\n".join(
            f"{self.opener}\n<function={name}>\n{_written(given)}</function>\n{self.closer}" for name, given in calls
        )

    def _read_calls(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
        yield from scan.spaces()
        heads = {f"<function={name}>": name for name in tools}
        head = yield from scan.take(*heads)
        if head is None:
            return False
        begin_call(scan, out, heads[head])
        schema = tools[heads[head]] or {}
        yield from scan.spaces()
        out.arguments("{")
        if (yield from scan.take("{")):
            yield from scan.json_object(out.arguments, depth=1)
            yield from scan.spaces()
        elif (yield from _read_parameters(scan, out, Value(schema, schema))):
            out.arguments("}")
        yield from scan.take("</function>", or_cut_short=True)
        yield from self._read_closer(scan, out)
        return True

    def _calls(self, tools: Schemas, *, parallel: bool) -> Pattern:
        functions = [Chain(f"\n<function={name}>\n", _parameters(name, schema)) for name, schema in tools.items()]
        call = Chain(Either(*functions), f"</function>\n{self.closer}")
        return Chain(separated(call, f"\n{self.opener}", many=parallel), optional("\n"))


def _read_parameters(scan: Scanner, out: Pieces, arguments: Value) -> Reading[bool]:
    """Returns whether they came to their end."""
    comma = ""
    while (yield from scan.take("<parameter=", or_cut_short=True)):
        letters: list[str] = []
        if not (yield from scan.until(">", letters.append)):
            return False
        name = "".join(letters)
        out.arguments(f"{comma}{_dumped(name)}: ")
        comma = ", "
        yield from scan.take("\n")
        if not (yield from _read_value(scan, out, arguments.child(name))):
            return False
        yield from scan.spaces()
    return True


def _read_value(scan: Scanner, out: Pieces, value: Value) -> Reading[bool]:
    """Only its schema tells a string from any other value. A string streams."""
    nulls = [option for option in value.options if option.keywords == {"type": "null"}]
    if nulls and (yield from scan.take(*(word + end for word in ("null", "None") for end in _VALUE_ENDS))):
        out.arguments("null")
        return True
    if all(option.is_any_string or option.strings or option in nulls for option in value.options):
        out.arguments('"')
        end = yield from scan.until(_VALUE_ENDS, lambda text: out.arguments(_dumped(text)[1:-1]))
        if end:
            out.arguments('"')
        return bool(end)
    held: list[str] = []
    end = yield from scan.until(_VALUE_ENDS, held.append)
    if end:
        out.arguments(_as_json("".join(held), value))
    return bool(end)


def _as_json(text: str, value: Value) -> str:
    spelled = _PYTHON.get(text.strip(), text.strip())
    try:
        parsed = pydantic_core.from_json(spelled, allow_inf_nan=False)
    except ValueError:
        return _dumped(text)
    return spelled if value.has_type_of(parsed) or not value.has_type_of("") else _dumped(text)


def _parameters(name: str, schema: Schema | None) -> Pattern:
    if schema is None:
        return Repeat(Chain("<parameter=", Regex(r"[^>\n]+"), ">\n", TextThrough(_VALUE_END), "\n"))
    if not schema:
        return ""
    fields = Value(schema, schema).fields
    if fields is None or not can_be_split(schema):
        return Chain(json_arguments(name, schema), "\n")
    parts = []
    for key, value, required in fields:
        part = Chain(f"<parameter={key}>\n", _value(value), "\n")
        parts.append(part if required else optional(part))
    return ArgumentsOf(name, Chain(*parts))


def _value(value: Value) -> Pattern:
    """Through its closing tag."""
    options = [option for option in value.options if option.keywords != {"type": "null"}]
    if not options or not all(option.is_any_string or option.strings for option in options):
        return Chain(value.as_json(), _VALUE_ENDS[0])
    if any(option.is_any_string for option in options):
        return TextThrough(_VALUE_END)
    words = [word for option in options for word in option.strings or ()]
    return Chain(Either(*words, *(["null"] if len(options) < len(value.options) else [])), _VALUE_ENDS[0])


def _written(arguments: Any) -> str:
    if not isinstance(arguments, dict):
        return f"{arguments}\n"
    texts = {name: value if isinstance(value, str) else _dumped(value) for name, value in arguments.items()}
    return "".join(f"<parameter={name}>\n{text}\n{_VALUE_END}\n" for name, text in texts.items())


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
