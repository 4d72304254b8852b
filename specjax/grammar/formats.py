"""Every kind of grammar as a *format*, a tree in JSON that can put them together. `structural_tag` takes one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.errors import RequestError
from specjax.grammar.json_schema.document import json_text
from specjax.grammar.limits import check_length

type Format = Mapping[str, Any]


class SchemaError(RequestError):
    index = 0  # of the schema that was refused, among those of its format


class PrefixError(RequestError):
    """`grammar_prefix` is not the start of any text of the grammar."""


def format_text(kind: str, value: Any) -> str:
    return json.dumps(as_format(kind, value))


def as_format(kind: str, value: Any) -> Format:
    """`kind` is the name of a field of `SamplingParams`."""
    if kind == "json_schema":
        return {"type": "json_schema", "json_schema": json.loads(json_text(value))}
    if kind == "structural_tag":
        tag = json.loads(json_text(value, kind))
        return tag["format"] if isinstance(tag, dict) and tag.get("type") == kind and "format" in tag else tag
    if kind == "choice":
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        if not is_list or not value or not all(isinstance(option, str) for option in value):
            raise RequestError("choice must be a list of at least one string.")
        check_length("|".join(value), "its list of choices")
        return {"type": "or", "elements": [{"type": "const_string", "value": option} for option in value]}
    if not isinstance(value, str):
        raise RequestError(f"{kind} must be a string, not {type(value).__name__}.")
    check_length(value, f"its {kind}" if kind == "regex" else "its text")
    return {"type": kind, "pattern" if kind == "regex" else kind: value}
