"""The keywords of JSON Schema that limit values, in the spelling of its 2020 draft, and the values that they take."""

import math
from collections.abc import Callable
from typing import Any

from specjax.errors import RequestError
from specjax.grammar.expressions import UNBOUNDED

type Keywords = dict[str, Any]


class Derived(dict[str, Any]):
    """A schema of our own making. It is not checked, and it may have keywords that start with "!"."""


TYPES = ("object", "array", "string", "number", "boolean", "null")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
OF_TYPE = {
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "!absent"),
    },
    "array": {
        *("prefixItems", "items", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    "string": {"minLength", "maxLength", "pattern", "format", "!pattern"},
    "number": {*BOUNDS, "multipleOf", "!integer"},
    "boolean": set(),
    "null": set(),
}
_LARGEST_COUNT = UNBOUNDED - 2  # no output comes near it
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef")


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    return _is_names(value) and set(value) <= {*TYPES, "integer"}


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_dependencies(value: Any) -> bool:
    return isinstance(value, dict) and all(is_schema(each) or _is_names(each) for each in value.values())


_SCHEMAS = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "items", "unevaluatedItems", "contains"),
    *("not", "if", "then", "else"),
)
_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Items", "Length", "Properties", "Contains")]
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"one of {', '.join(TYPES)}, integer, or a list of them", _is_types),
    "const": ("a value", lambda value: True),
    "required": ("a list of names", _is_names),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(("properties", "patternProperties"), ("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys(_DEPENDENCIES, ("an object of schemas or lists of names", _is_dependencies)),
    **dict.fromkeys(_SCHEMAS, ("a schema", is_schema)),
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf", "prefixItems"), ("a list", lambda v: isinstance(v, list))),
    **dict.fromkeys(("$ref", "pattern", "format"), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(_COUNTS, ("a whole number", _is_count)),
    **dict.fromkeys(BOUNDS, ("a number", _is_number)),
}


def constraints(schema: Any) -> Keywords:
    """The keywords of a schema that limit its values. As the standard says, unknown ones are passed over.

    `type` is a list, `const` an `enum`, and all dependencies are pairs of a name and a schema.
    """
    if not is_schema(schema):
        raise RequestError(f"A schema must be an object or a boolean, not {type(schema).__name__}.")
    if isinstance(schema, bool):
        return {} if schema else {"type": []}
    for keyword in _UNSUPPORTED:
        if keyword in schema:
            raise RequestError(f"The schema keyword {keyword!r} cannot be enforced.")
    kept = _respelled({keyword: value for keyword, value in schema.items() if keyword in _VALUES}, schema)
    for keyword, value in kept.items():
        expected, is_valid = _VALUES[keyword]
        if not is_valid(value):
            raise RequestError(f"The schema keyword {keyword!r} must be {expected}.")

    kept |= {keyword: min(int(kept[keyword]), _LARGEST_COUNT) for keyword in _COUNTS if keyword in kept}
    if "const" in kept:
        value = kept.pop("const")
        kept["enum"] = [value] if identity(value) in map(identity, kept.get("enum", [value])) else []
    dependencies = [
        (name, Derived(required=needed) if isinstance(needed, list) else needed)
        for keyword in _DEPENDENCIES
        for name, needed in kept.pop(keyword, {}).items()
    ]
    if dependencies:
        kept["dependencies"] = dependencies
    if kept.get("uniqueItems") is False:
        del kept["uniqueItems"]
    return kept


def _respelled(kept: Keywords, schema: dict[str, Any]) -> Keywords:
    """With the forms of earlier drafts changed to today's."""
    if isinstance(kept.get("type"), str):
        kept["type"] = [kept["type"]]
    if isinstance(kept.get("items"), list) and "prefixItems" not in kept:
        kept["prefixItems"] = kept.pop("items")
        if "additionalItems" in schema:
            kept["items"] = schema["additionalItems"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and bound in kept:
            kept[exclusive] = kept.pop(bound)
    return kept


def types_of(keywords: Keywords) -> set[str]:
    """Those of which it may admit a value. Integers are numbers."""
    types = {"number" if name == "integer" else name for name in keywords.get("type", TYPES)}
    return types & set(map(type_of, keywords["enum"])) if "enum" in keywords else types


def is_integer_only(keywords: Keywords) -> bool:
    return "integer" in keywords.get("type", ()) and "number" not in keywords["type"]


def type_of(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}
    return names.get(type(value), "null")


def identity(value: Any) -> Any:
    """Equal for equal JSON values: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return "object", frozenset((name, identity(member)) for name, member in value.items())
    return type_of(value), tuple(map(identity, value)) if isinstance(value, list) else value
