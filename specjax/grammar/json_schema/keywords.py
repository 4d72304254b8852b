"""The keywords of JSON Schema: which are enforced, what values they take, and how two sets of them combine."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from specjax.errors import RequestError
from specjax.grammar.json_schema.numerals import BOUNDS

type Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
OF_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": set(BOUNDS),
}
_INERT = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("$schema", "$comment", "$defs", "definitions"),
}
# The first keyword of a pair applies to whatever the second one, in the same schema, does not cover.
_ENTANGLED = (("additionalProperties", "properties"), ("items", "prefixItems"))


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    return value in TYPES or (_is_names(value) and set(value) <= set(TYPES))


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"one of {', '.join(TYPES)}, or a list of them", _is_types),
    "const": ("a value", lambda value: True),
    "properties": ("an object", lambda value: isinstance(value, dict)),
    "required": ("a list of names", _is_names),
    **dict.fromkeys(("additionalProperties", "items"), ("a schema", _is_schema)),
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf", "prefixItems"), ("a list", lambda v: isinstance(v, list))),
    **dict.fromkeys(("$ref", "pattern", "format"), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), ("a whole number", _is_count)),
    **dict.fromkeys(BOUNDS, ("a number", _is_number)),
}


def constraints(schema: Any) -> Schema:
    """The keywords of a schema that limit its values. Refuses those that cannot be enforced."""
    if not _is_schema(schema):
        raise RequestError(f"A schema must be an object or a boolean, not {type(schema).__name__}.")
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    kept = {}
    for keyword, value in schema.items():
        if keyword in _INERT or keyword.startswith("x-") or (keyword == "uniqueItems" and value is False):
            continue
        if keyword not in _VALUES:
            raise RequestError(f"The schema keyword {keyword!r} cannot be enforced.")
        expected, is_valid = _VALUES[keyword]
        if not is_valid(value):
            raise RequestError(f"The schema keyword {keyword!r} must be {expected}.")
        kept[keyword] = value
    return kept


def merge(outer: Schema, inner: Schema, through: str) -> Schema:
    """One schema that asks for all that both do."""
    merged = outer | inner
    for keyword in outer.keys() & inner.keys():
        if keyword == "type":
            merged[keyword] = [name for name in TYPES if name in types_of(outer) & types_of(inner)]
        elif keyword == "required":
            merged[keyword] = outer[keyword] + inner[keyword]
        elif keyword == "properties" and not outer[keyword].keys() & inner[keyword].keys():
            merged[keyword] = outer[keyword] | inner[keyword]
        elif repr(outer[keyword]) != repr(inner[keyword]):
            raise RequestError(f"{keyword!r} cannot be enforced both inside and beside {through!r}.")
    for rest, listed in _ENTANGLED:
        if any(side.get(rest, True) is not True and side.get(listed) != merged.get(listed) for side in (outer, inner)):
            raise RequestError(f"{rest!r} and {listed!r} cannot be enforced on different sides of {through!r}.")
    return merged


def types_of(schema: Schema) -> set[str]:
    """The types that `type` admits. Integers are among the numbers."""
    stated = schema.get("type", TYPES)
    names = {stated} if isinstance(stated, str) else set(stated)
    return names | {"integer"} if "number" in names else names


def listed_values(schema: Schema) -> list[Any] | None:
    """The values of `const` or `enum` that have the right type, or None if there is neither keyword."""
    if "const" not in schema and "enum" not in schema:
        return None
    values = [schema["const"]] if "const" in schema else schema["enum"]
    if "const" in schema and "enum" in schema and repr(schema["const"]) not in map(repr, schema["enum"]):
        return []
    types = types_of(schema)
    return [value for value in values if _type_of(value) in types]


def exclusive(first: Schema, second: Schema, flatten: Callable[[Any], Schema]) -> bool:
    """Whether it is plain that no value fits both: by type, by listed values, or by a required tag."""
    shared = types_of(first) & types_of(second)
    if shared != {"object"}:
        return not shared or _differ(first, second)
    tags = set(first.get("required", ())) & set(second.get("required", ()))
    ours, theirs = first.get("properties", {}), second.get("properties", {})
    return any(_differ(flatten(ours.get(tag, True)), flatten(theirs.get(tag, True))) for tag in tags)


def _differ(first: Schema, second: Schema) -> bool:
    ours, theirs = listed_values(first), listed_values(second)
    return ours is not None and theirs is not None and not any(value in theirs for value in ours)


def _type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names: Mapping[type, str] = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}
    return names.get(type(value), "null")
