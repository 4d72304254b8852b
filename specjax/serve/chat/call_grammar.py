"""The grammar that holds a reply to its tools."""

from collections.abc import Mapping
from typing import Any

from specjax.errors import RequestError
from specjax.grammar import escape, schema_regex
from specjax.grammar.patterns import either
from specjax.serve.chat.tools import Tools
from specjax.serve.errors import ApiError
from specjax.text.parsers import pattern
from specjax.text.parsers.calls.base import ToolFormat


def grammar_for(tools: Tools | None, own: Mapping[str, Any], tool_format: ToolFormat | None) -> dict[str, Any]:
    """Keywords for `SamplingParams`, in place of the request's `own` grammar."""
    if tool_format is None or not ((own and (tools or tool_format.frames_replies)) or (tools and tools.enforced)):
        return {}
    schemas = {name: _enforced(name, tools) for name in tools.schemas} if tools else {}
    required = bool(tools and tools.required)
    reply = tool_format.reply(schemas, _answer(own), required=required, parallel=bool(tools and tools.parallel))
    return {"json_schema": None, "choice": None, "regex": _regex(reply)}


def _enforced(name: str, tools: Tools) -> Mapping[str, Any] | None:
    schema = tools.schemas[name]
    try:
        schema_regex({"type": "object", **schema})
    except RequestError as error:
        if name in tools.strict:
            raise ApiError(f"The parameters of {name} cannot be enforced. {error}", param="tools") from None
        return None
    return schema


def _answer(own: Mapping[str, Any]) -> pattern.Pattern | None:
    if "json_schema" in own:
        return pattern.Json(own["json_schema"])
    if "regex" in own:
        return pattern.Given({"type": "regex", "pattern": own["regex"]})
    return pattern.Either(*own["choice"]) if own else None


def _regex(part: pattern.Pattern) -> str:
    match part:
        case str():
            return escape(part)
        case pattern.Given():
            return either([part.format["pattern"]])
        case pattern.ArgumentsOf():
            return _regex(part.arguments)
        case pattern.Json():
            return schema_regex(part.schema)
        case pattern.Regex():
            return either([part.regex])
        case pattern.TextWithout():
            return _without(part.tag)
        case pattern.TextThrough():
            return _without(part.tag) + escape(part.tag)
        case pattern.Chain():
            return "".join(map(_regex, part.parts))
        case pattern.Either():
            return either(map(_regex, part.options))
        case pattern.Repeat():
            return f"(?:{_regex(part.part)})*"


def _without(tag: str) -> str:
    """Matches any text that lacks this tag, whose first character must occur in it only once."""
    first, starts = escape(tag[0]), [escape(tag[:size]) for size in range(1, len(tag))]
    strays = [f"{start}[^{first}{escape(following)}]" for start, following in zip(starts, tag[1:], strict=True)]
    return f"(?:[^{first}]|{either(starts)}*{either(strays)})*{either(starts)}*"
