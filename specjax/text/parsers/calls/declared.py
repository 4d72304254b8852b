"""Calls in a format that a tokenizer's `response_template` declares. transformers reads them, each once it is whole."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from specjax.errors import RequestError
from specjax.text.parsers.calls.base import Schemas, ToolFormat
from specjax.text.parsers.pattern import Pattern
from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner

CALLS_FIELD = "tool_calls"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclasses.dataclass(frozen=True)
class DeclaredCalls(ToolFormat):
    template: Mapping[str, Any]

    has_special_tags = True

    def read(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[None]:
        from transformers.utils.chat_parsing import ResponseParser

        listed = [{"name": name, "parameters": schema} for name, schema in tools.items()]
        parser = ResponseParser(self.template, prefix="", tools=listed)
        scan.record()  # what no event has accounted for
        letter = "?"
        while letter:
            letter = yield from scan.peek()
            yield from scan.take(letter)  # one at a time, so that an error loses no earlier event
            try:
                for event in parser.feed(letter) if letter else parser.finalize()[1]:
                    if _pass_on(event, out, tools):
                        scan.record()
            except (ValueError, KeyError, TypeError, RecursionError):
                out.content(scan.recorded())
                break
        scan.stop_recording()
        yield from scan.rest(out.content)

    def reply(self, tools: Schemas, answer: Pattern | None, *, required: bool, parallel: bool) -> Pattern:
        raise RequestError(
            "This model's calls are read by its response_template, which gives no grammar. So a call cannot be "
            "required, be strict, or go with a response_format."
        )


def _pass_on(event: Mapping[str, Any], out: Pieces, tools: Schemas) -> bool:
    """Returns whether all the text so far has been dealt with."""
    if event["field"] != CALLS_FIELD:
        if event["type"] == "region_chunk":
            (out.reasoning if event["field"] in _REASONING_FIELDS else out.content)(event["text"])
        return event["type"] == "region_chunk"
    if event["type"] != "region_close":
        return False
    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
    functions = [call["function"] for call in calls]
    if not all(function["name"] in tools for function in functions):
        raise ValueError("not a listed tool")
    for function in functions:
        out.call(function["name"])
        out.arguments(json.dumps(function.get("arguments", {}), ensure_ascii=False))
    return True
