"""The ways to fail a schema, each as a schema.

Where a way cannot be put so, it is left out. That loses some values, and never lets in a wrong one.
"""

from collections.abc import Iterator
from typing import Any

from specjax.grammar.json_schema.keywords import TYPES, Derived, Keywords, is_integer_only, type_of

_OPPOSITES = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


def negated(schema: Any) -> Derived:
    return Derived({"not": schema})


def without(name: str) -> Derived:
    return Derived({"!absent": [name]})


def with_member(name: str, schema: Any = True) -> Derived:
    return Derived(required=[name], properties={name: schema})


def violations(keywords: Keywords) -> Iterator[tuple[str | None, Any]]:
    """Each comes with the type of value that it holds for, or None for any."""
    if "$ref" in keywords:
        # Earlier drafts ignore the keywords beside it, so to fail those may not be to fail.
        yield None, negated(keywords["$ref"])
        return
    yield from _of_values(keywords)
    yield from _of_members(keywords)
    yield from ((None, schema) for schema in _of_logic(keywords))


def _of_values(keywords: Keywords) -> Iterator[tuple[str, Any]]:
    if is_integer_only(keywords):
        yield "number", Derived({"!integer": True})
    for name in TYPES if "enum" in keywords else ():
        values = [value for value in keywords["enum"] if type_of(value) == name]
        if name in ("object", "array"):
            yield name, Derived(allOf=[negated(_like(value)) for value in values])
        else:
            yield name, Derived({"!enum": values})
    for bound, opposite in _OPPOSITES.items():
        if bound in keywords:
            yield "number", Derived({opposite: keywords[bound]})
    for what, name in _COUNTED.items():
        if keywords.get(f"min{what}"):
            yield name, Derived({f"max{what}": keywords[f"min{what}"] - 1})
        if f"max{what}" in keywords:
            yield name, Derived({f"min{what}": keywords[f"max{what}"] + 1})
    if "pattern" in keywords:
        yield "string", Derived({"!pattern": keywords["pattern"]})


def _like(value: dict[str, Any] | list[Any]) -> Derived:
    """A schema that this value fits, and few others."""
    if isinstance(value, list):
        return Derived(prefixItems=[Derived(enum=[item]) for item in value], minItems=len(value), maxItems=len(value))
    return Derived(required=list(value), properties={name: Derived(enum=[value[name]]) for name in value})


def _of_members(keywords: Keywords) -> Iterator[tuple[str, Any]]:
    for name in keywords.get("required", ()):
        yield "object", without(name)
    for name, member in keywords.get("properties", {}).items():
        yield "object", with_member(name, negated(member))
    for name, needed in keywords.get("dependencies", ()):
        yield "object", Derived({"required": [name], "not": needed})
    items = [*keywords.get("prefixItems", ()), *([keywords["items"]] if "items" in keywords else [])]
    for index, item in enumerate(items):
        yield "array", Derived(minItems=index + 1, prefixItems=[*[True] * index, negated(item)])
    if "contains" in keywords and keywords.get("minContains", 1):
        yield "array", Derived(items=negated(keywords["contains"]))


def _of_logic(keywords: Keywords) -> Iterator[Any]:
    if "not" in keywords:
        yield keywords["not"]
    yield from map(negated, keywords.get("allOf", ()))
    for keyword in ("anyOf", "oneOf"):
        if keyword in keywords:
            yield Derived(allOf=[negated(branch) for branch in keywords[keyword]])
    if "if" in keywords:
        for keyword, condition in (("then", keywords["if"]), ("else", negated(keywords["if"]))):
            if keyword in keywords:
                yield Derived(allOf=[condition, negated(keywords[keyword])])
