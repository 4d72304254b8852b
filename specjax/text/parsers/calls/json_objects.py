"""A call is a JSON object with a name and arguments: Hermes, Llama 3, Granite, Phi, Nemotron-H and early Mistrals."""

import dataclasses
import json
import re
from typing import Any

from specjax.text.parsers.calls.base import Schemas, TaggedCalls, begin_call, json_arguments
from specjax.text.parsers.pattern import Chain, Either, Pattern, optional, separated
from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner, discard

_HEAD = re.compile(
    r'\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_KEYS = {"type", "id", "name", "arguments", "parameters"}


@dataclasses.dataclass(frozen=True)
class JsonCalls(TaggedCalls):
    """Each call stands between its own opener and closer."""

    arguments_key: str = "arguments"

    def write(self, calls: list[tuple[str, Any]]) -> str:
        if not self.opener:
            return f"{self.closer} ".join(self._written(calls))
        return "\n".join(f"{self.opener}\n{call}\n{self.closer}" for call in self._written(calls))

    def _written(self, calls: list[tuple[str, Any]]) -> list[str]:
        return [json.dumps({"name": name, self.arguments_key: given}, ensure_ascii=False) for name, given in calls]

    def _read_calls(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
        if not (yield from _read_object(scan, out, tools)):
            return False
        yield from self._read_closer(scan, out)
        return True

    def _calls(self, tools: Schemas, *, parallel: bool) -> Pattern:
        if not self.opener:  # Llama 3's template takes only one call a turn
            return self._any_call(tools)
        call = Chain("\n", self._any_call(tools), f"\n{self.closer}")
        return Chain(separated(call, f"\n{self.opener}"), optional("\n")) if parallel else call

    def _any_call(self, tools: Schemas) -> Pattern:
        calls = [
            Chain(f'{{"name": "{name}", "{self.arguments_key}": ', json_arguments(name, schema), "}")
            for name, schema in tools.items()
        ]
        return Either(*calls)


@dataclasses.dataclass(frozen=True)
class JsonListCalls(JsonCalls):
    """One opener, and a list of all the calls."""

    def write(self, calls: list[tuple[str, Any]]) -> str:
        return f"{self.opener}[{', '.join(self._written(calls))}]{self.closer}"

    def _read_calls(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
        yield from scan.spaces()
        if not ((yield from scan.take("[")) and (yield from _read_object(scan, out, tools))):
            return False
        yield from scan.spaces()
        while (yield from scan.take(",")):
            scan.record()
            if not (yield from _read_object(scan, out, tools)):
                out.content(scan.recorded())
            yield from scan.spaces()
        yield from scan.take("]")
        yield from self._read_closer(scan, out)
        return True

    def _calls(self, tools: Schemas, *, parallel: bool) -> Pattern:
        return Chain(optional(" "), "[", separated(self._any_call(tools), ", ", many=parallel), f"]{self.closer}")


def _read_object(scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
    """A call that starts with its name streams its arguments. Any other object is held until it closes."""
    yield from scan.spaces()
    if not (yield from scan.take("{")):
        return False
    held: list[str] = []
    brace = yield from scan.json_brace(held.append)
    head = _HEAD.fullmatch("".join(held))
    if head and head[1] in tools:
        begin_call(scan, out, head[1])
        out.arguments("{")
        yield from scan.json_object(out.arguments, depth=1)
        yield from scan.json_object(discard, depth=1)
        return True
    yield from scan.json_object(held.append, depth=2 if brace == "{" else 0)
    try:
        call = json.loads("{" + "".join(held))
    except (ValueError, RecursionError):
        return False
    name = call.get("name")
    arguments = call.get("arguments", call.get("parameters", {}))
    if not (isinstance(name, str) and name in tools and isinstance(arguments, dict | str) and call.keys() <= _KEYS):
        return False
    begin_call(scan, out, name)
    out.arguments(json.dumps(arguments) if isinstance(arguments, dict) else arguments)
    return True
