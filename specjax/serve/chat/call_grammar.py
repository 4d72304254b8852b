"""The grammar that holds a reply to its tools."""

from collections.abc import Mapping
from typing import Any

from specjax.grammar import as_format
from specjax.serve.chat.tools import Tools
from specjax.serve.json_object import Json
from specjax.text.parsers import pattern
from specjax.text.parsers.calls.base import Schemas, ToolFormat


class CallGrammar:
    """`own` is the request's own grammar, if it has one, as a keyword of `SamplingParams`."""

    def __init__(self, tools: Tools | None, own: Mapping[str, Any], tool_format: ToolFormat) -> None:
        self._format = tool_format
        self._schemas: Schemas = tools.schemas if tools else {}
        self._strict = tools.strict if tools else frozenset()
        self._required = bool(tools and tools.required)
        self._parallel = bool(tools and tools.parallel)
        self._answer = pattern.Given(as_format(*next(iter(own.items())))) if own else None
        self._owners: list[str] = []  # of the tag's schemas, in order. The answer's come after these

    def structural_tag(self) -> Json:
        self._owners = []
        reply = self._format.reply(self._schemas, self._answer, required=self._required, parallel=self._parallel)
        return self._element(reply, "")

    def loosen(self) -> bool:
        """Let the tools that are not strict take any arguments. Returns whether that changes anything."""
        before = self._schemas
        self._schemas = {
            name: schema if name in self._strict or not schema else None for name, schema in before.items()
        }
        return self._schemas != before

    def tool_of(self, schema: int) -> str | None:
        return self._owners[schema] if schema < len(self._owners) else None

    def _element(self, part: pattern.Pattern, tool: str) -> Json:
        match part:
            case str():
                return {"type": "const_string", "value": part}
            case pattern.Given():
                return dict(part.format)
            case pattern.ArgumentsOf():
                return self._element(part.arguments, part.tool)
            case pattern.Json():
                self._owners.append(tool)
                anything = {"type": "json_schema", "json_schema": {"type": "object"} if part.is_whole else {}}
                fallback = {} if tool in self._strict else {"fallback": anything}
                return {"type": "json_schema", "json_schema": part.schema, **fallback}
            case pattern.Regex():
                return {"type": "regex", "pattern": part.regex}
            case pattern.TextWithout():
                return {"type": "any_text", "excludes": [part.tag]}
            case pattern.TextThrough():
                return {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": part.tag}
            case pattern.Chain():
                return {"type": "sequence", "elements": [self._element(each, tool) for each in part.parts]}
            case pattern.Either():
                return {"type": "or", "elements": [self._element(each, tool) for each in part.options]}
            case pattern.Repeat():
                return {"type": "star", "content": self._element(part.part, tool)}
