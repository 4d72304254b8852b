"""A call is `call:name{key:value}`, with bare keys and a token for a string's quotes: Gemma 4 and FunctionGemma."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from specjax.text.parsers.calls.base import Schema, Schemas, TaggedCalls, begin_call, json_arguments
from specjax.text.parsers.calls.properties import Value, can_be_split
from specjax.text.parsers.pattern import ArgumentsOf, Chain, Either, Pattern, TextThrough, optional, separated
from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner

_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_KEY_END = re.compile(r"[:}<]")
_WORD_END = re.compile(r"[,}\]<]")
_DEEPEST = 6
_MOST_PARTS = 512  # of a schema that are spelled Gemma's way. Definitions may refer to each other without end


@dataclasses.dataclass(frozen=True)
class GemmaCalls(TaggedCalls):
    quote: str

    def write(self, calls: list[tuple[str, Any]]) -> str:
        return "".join(f"{self.opener}call:{name}{self._written(given)}{self.closer}" for name, given in calls)

    def _written(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{name}:{self._written(item)}" for name, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._written, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else json.dumps(value)

    def _read_calls(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
        yield from scan.spaces()
        heads = {f"call:{name}{{": name for name in tools}
        head = yield from scan.take(*heads)
        if head is None:
            return False
        begin_call(scan, out, heads[head])
        yield from self._read_arguments(scan, out)
        yield from self._read_closer(scan, out)
        return True

    def _read_arguments(self, scan: Scanner, out: Pieces) -> Reading[None]:
        """Writes them as JSON, as they come."""
        out.arguments("{")
        open_brackets = ["{"]
        wants_key = True
        while open_brackets:
            yield from scan.spaces()
            ahead = yield from scan.peek()
            if ahead in _PUNCTUATION:
                yield from scan.take(ahead)
                out.arguments(_PUNCTUATION[ahead])
                if ahead in "{[":
                    open_brackets.append(ahead)
                elif ahead in "}]":
                    open_brackets.pop()
                wants_key = ahead in "{," and open_brackets[-1] == "{"
            elif ahead == '"':
                yield from scan.json_string(out.arguments)
            elif ahead and (yield from scan.take(self.quote)):
                out.arguments('"')
                if (yield from scan.until([self.quote], lambda text: out.arguments(_dumped(text)[1:-1]))):
                    out.arguments('"')
            elif ahead in ("", "<"):
                return
            else:
                letters: list[str] = []
                yield from scan.up_to(_KEY_END if wants_key else _WORD_END, letters.append)
                word = "".join(letters).rstrip()
                out.arguments(_dumped(word) if wants_key else _literal(word))

    def _calls(self, tools: Schemas, *, parallel: bool) -> Pattern:
        calls = [Chain(f"call:{name}", self._arguments(name, schema)) for name, schema in tools.items()]
        return separated(Either(*calls), self.opener, many=parallel)

    def _arguments(self, name: str, schema: Schema | None) -> Pattern:
        """Through the closer."""
        if schema is None:
            return Chain("{", TextThrough("}" + self.closer))
        value = Value(schema, schema)
        if value.fields is None or not can_be_split(schema):
            return Chain(json_arguments(name, schema), self.closer)
        return Chain(ArgumentsOf(name, _Speller(self.quote).value(value)), self.closer)


class _Speller:
    def __init__(self, quote: str) -> None:
        self._quote = quote
        self._parts = 0

    def value(self, value: Value, around: tuple[Any, ...] = (), copies: int = 1) -> Pattern:
        """`around` has the schemas that hold it, and the pattern will stand `copies` times in the whole."""
        self._parts += copies
        if self._parts > _MOST_PARTS or value.schema in around or len(around) > _DEEPEST:
            return value.as_json()
        around = (*around, value.schema)
        if len(value.options) > 1 and all(isinstance(option.schema, dict) for option in value.options):
            return Either(*(self.value(option, around, copies) for option in value.options))
        if value.is_any_string:
            return Chain(self._quote, TextThrough(self._quote))
        if value.strings:
            return Chain(self._quote, Either(*value.strings), self._quote)
        if value.items:
            return Chain("[", optional(separated(self.value(value.items, around, 2 * copies), ",")), "]")
        if value.fields is None:
            return value.as_json()
        fields = sorted(value.fields, key=lambda field: field[0].lower())  # as the template has them
        needed = [required for _, _, required in fields]
        copies *= 1 if any(needed) else len(fields)
        if copies * len(fields) > _MOST_PARTS:
            return value.as_json()
        members = [Chain(f"{name}:", self.value(child, around, copies)) for name, child, _ in fields]
        return Chain("{", _with_commas(members, needed), "}")


def _with_commas(members: Sequence[Pattern], needed: list[bool]) -> Pattern:
    later = [
        Chain(",", each) if required else optional(",", each) for each, required in zip(members, needed, strict=True)
    ]
    if not any(needed):
        return Either("", *(Chain(member, *later[index + 1 :]) for index, member in enumerate(members)))
    first = needed.index(True)
    return Chain(*(optional(member, ",") for member in members[:first]), members[first], *later[first + 1 :])


def _literal(word: str) -> str:
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word, _dumped(word))


def _dumped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
