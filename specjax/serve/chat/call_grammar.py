"""The grammar that holds a reply to its tools."""

from collections.abc import Mapping
from typing import Any

from specjax.grammar import as_format
from specjax.serve.chat.tools import Tools
from specjax.serve.json_object import Json
from specjax.text.parsers import pattern
from specjax.text.parsers.calls.base import ToolFormat


def grammar_for(tools: Tools | None, own: Mapping[str, Any], tool_format: ToolFormat | None) -> Json:
    """Keywords for `SamplingParams`, in place of the request's `own` grammar."""
    if tool_format is None or not ((own and (tools or tool_format.frames_replies)) or (tools and tools.enforced)):
        return {}
    answer = pattern.Given(as_format(*next(iter(own.items())))) if own else None
    required = bool(tools and tools.required)
    parallel = bool(tools and tools.parallel)
    reply = tool_format.reply(tools.schemas if tools else {}, answer, required=required, parallel=parallel)
    return dict.fromkeys(own) | {"structural_tag": _format(reply, tools.strict if tools else frozenset(), True)}


def _format(part: pattern.Pattern, strict: frozenset[str], must_hold: bool) -> Json:
    match part:
        case str():
            return {"type": "const_string", "value": part}
        case pattern.Given():
            return dict(part.format)
        case pattern.ArgumentsOf():
            return _format(part.arguments, strict, part.tool in strict)
        case pattern.Json():
            anything = {"type": "json_schema", "json_schema": {"type": "object"} if part.is_whole else {}}
            return {"type": "json_schema", "json_schema": part.schema} | ({} if must_hold else {"fallback": anything})
        case pattern.Regex():
            return {"type": "regex", "pattern": part.regex}
        case pattern.TextWithout():
            return {"type": "any_text", "excludes": [part.tag]}
        case pattern.TextThrough():
            return {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": part.tag}
        case pattern.Chain():
            return {"type": "sequence", "elements": [_format(each, strict, must_hold) for each in part.parts]}
        case pattern.Either():
            return {"type": "or", "elements": [_format(each, strict, must_hold) for each in part.options]}
        case pattern.Repeat():
            return {"type": "star", "content": _format(part.part, strict, must_hold)}
