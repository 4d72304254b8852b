"""Finds tool calls in a reply while it streams."""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

from specjax.text.parsers.tool_formats import ToolFormat

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class ToolCallParser:
    """Takes a reply in pieces, and gives the same content and calls wherever the reply was cut.

    A call that starts with its name streams its arguments. Any other object is held until it closes. Whatever turns
    out not to be a call of a known tool is content.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str], *, parallel: bool) -> None:
        self._format, self._names, self._parallel = tool_format, names, parallel
        self.calls = 0
        self._held = ""  # may yet be content
        self._spoke = self._after_call = False
        self._json = _Nesting()
        self._is_call = self._in_arguments = False  # of the object that is open
        self._content = ""
        self._deltas: dict[int, dict[str, Any]] = {}

    def push(self, text: str, *, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The content and the entries of `delta.tool_calls` that this piece adds."""
        for char in text:
            if self._json.depth:
                self._inside(char)
            else:
                self._outside(char)
        if last and not (self.calls and self._format.closer.startswith(self._held.lstrip())):
            self._release()
        content, deltas, self._content, self._deltas = self._content, self._deltas, "", {}
        return content, [delta for index, delta in deltas.items() if self._parallel or index == 0]

    def _outside(self, char: str) -> None:
        opener, closer = self._format.opener, self._format.closer
        before = self._held.lstrip()
        seen = (before + char).lstrip()
        if self._after_call and seen == closer:
            self._held, self._after_call = "", False
        elif (self._after_call and closer.startswith(seen)) or opener.startswith(seen) or seen.rstrip() == opener:
            self._held += char
        elif char == "{" and before.rstrip() == opener and (opener or not self._spoke):
            self._inside(char)
        elif before:
            self._release()
            self._outside(char)  # it may start an opener itself
        else:
            self._held += char
            self._release()

    def _inside(self, char: str) -> None:
        self._json.read(char)
        if self._in_arguments:
            self._add_arguments(char)
            self._in_arguments = self._json.depth > 1
        elif not self._is_call:
            self._held += char
            head = char == "{" and self._json.depth == 2 and _HEAD.fullmatch(self._held, self._held.index("{"))
            if head and head[1] in self._names:
                self._begin_call(head[1], "{")
                self._in_arguments = True
            elif not self._json.depth:
                self._read_whole()
        if not self._json.depth:
            self._after_call, self._is_call = self._is_call, False

    def _read_whole(self) -> None:
        try:
            call = json.loads(self._held[self._held.index("{") :])
        except (ValueError, RecursionError):
            call = {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        known = isinstance(name, str) and name in self._names
        if known and isinstance(arguments, dict | str) and call.keys() <= {"type", "name", "arguments", "parameters"}:
            self._begin_call(name, json.dumps(arguments) if isinstance(arguments, dict) else arguments)
        else:
            self._release()

    def _begin_call(self, name: str, arguments: str) -> None:
        self._deltas[self.calls] = {
            "index": self.calls,
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self.calls += 1
        self._held, self._is_call = "", True

    def _add_arguments(self, text: str) -> None:
        index = self.calls - 1
        self._deltas.setdefault(index, {"index": index, "function": {"arguments": ""}})["function"]["arguments"] += text

    def _release(self) -> None:
        self._content += self._held
        self._held, self._spoke, self._after_call = "", True, False


class _Nesting:
    """How many of a JSON text's braces are open."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def read(self, char: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        else:
            self._in_string = char == '"'
            self.depth += (char == "{") - (char == "}")
