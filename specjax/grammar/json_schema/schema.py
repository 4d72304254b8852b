"""A JSON schema as a regex, all of whose matches are valid under it.

outlines-core has such a step, but it drops or misreads keywords without a word: bounds, `required`, `oneOf`, a
`pattern` that admits a quote. Checking a schema against all of that would take more code than this does.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from specjax.errors import RequestError
from specjax.grammar.automaton import MAX_CHARACTERS, check_length, too_large
from specjax.grammar.json_schema import keywords
from specjax.grammar.json_schema.keywords import Schema
from specjax.grammar.json_schema.numerals import BOUNDS, number_regex
from specjax.grammar.json_schema.strings import ANY_STRING, string_regex
from specjax.grammar.patterns import either, escape, repeat

# How deep a value may nest where the schema leaves it open. Each level makes the regex four times as long.
_ROOT_OPEN_DEPTH = 4
_MEMBER_OPEN_DEPTH = 2
_RECURSIONS = 3
_INDENT = 4
# References can make the work exponential, even where little of it ends up in the regex.
_MAX_WORK = 20 * MAX_CHARACTERS
_WORK_PER_SCHEMA = 200


def schema_regex(schema: Mapping[str, Any] | str) -> str:
    """A regex for the JSON texts of a schema, which is safe to join to others."""
    root = json.loads(schema_text(schema))
    if isinstance(root, dict):
        # Deeper down, $id changes what a reference means, and is refused.
        root.pop("$id", None)
    is_open = keywords.constraints(root).keys() <= {"type"}
    try:
        regex = _Writer(root).value(root, _Place(open_until=_ROOT_OPEN_DEPTH if is_open else None))
    except RecursionError:
        raise too_large("the schema is nested too deeply") from None
    if regex is None:
        raise RequestError("No value can be written that fits the schema.")
    return regex


def schema_text(schema: Mapping[str, Any] | str) -> str:
    """One spelling for a schema. Keys keep their order, as that is the order of the output."""
    try:
        if isinstance(schema, str):
            check_length(schema, "the schema")
            schema = json.loads(schema)
        text = json.dumps(dict(schema) if isinstance(schema, Mapping) else schema, allow_nan=False)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.") from None
    check_length(text, "the schema")
    return text


@dataclasses.dataclass(frozen=True)
class _Place:
    level: int = 0  # the objects and arrays around a value
    references: tuple[str, ...] = ()  # those followed on the way to it
    open_until: int | None = None  # inside a value that the schema leaves open, the level at which nesting ends

    def inside(self) -> "_Place":
        return dataclasses.replace(self, level=self.level + 1)

    def opened(self) -> "_Place":
        return dataclasses.replace(self, open_until=self.open_until or self.level + _MEMBER_OPEN_DEPTH)

    @property
    def gap(self) -> str:
        return rf"(?: |\n[ \t]{{0,{_INDENT * self.level}}})?"

    def enclose(self, opening: str, body: str | None, closing: str, *, may_be_empty: bool) -> str | None:
        if body is None:
            return escape(opening + closing) if may_be_empty else None
        filled = self.inside().gap + body + self.gap
        return escape(opening) + (f"(?:{filled})?" if may_be_empty else filled) + escape(closing)


class _Writer:
    """Each method gives a regex, or None where no value fits."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._work = 0

    def value(self, schema: Any, place: _Place) -> str | None:
        schema, place = self._flatten(schema, place)
        regex = self._flat_value(schema, place)
        check_length(regex or "", "its regex")
        self._charge(len(regex or ""))
        return regex

    def _charge(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise too_large("the schema has too many parts once its references are followed")

    def _flatten(self, schema: Any, place: _Place) -> tuple[Schema, _Place]:
        """Fold `$ref` and `allOf` into the schema's own keywords."""
        self._charge(_WORK_PER_SCHEMA)
        schema = keywords.constraints(schema)
        parts = [("allOf", part) for part in schema.pop("allOf", ())]
        if (reference := schema.pop("$ref", None)) is not None:
            target = self._follow(reference) if place.references.count(reference) < _RECURSIONS else False
            place = dataclasses.replace(place, references=(*place.references, reference))
            if target is False:
                return keywords.constraints(False), place
            parts.append(("$ref", target))
        for keyword, part in parts:
            inner, place = self._flatten(part, place)
            schema = keywords.merge(schema, inner, keyword)
        return schema, place

    def _follow(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise RequestError(f"The '$ref' {reference!r} is not local. It must be '#' or start with '#/'.")
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            try:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                raise RequestError(f"The '$ref' {reference!r} points to nothing in the schema.") from None
        return target

    def _flat_value(self, schema: Schema, place: _Place) -> str | None:
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                return self._alternatives(schema, keyword, place)
        if (values := keywords.listed_values(schema)) is not None:
            if values and (others := schema.keys() - {"type", "enum", "const"}):
                raise RequestError(f"{min(others)!r} cannot be enforced beside 'enum' or 'const'.")
            return _any_of([_literal(value) for value in values])
        types = keywords.types_of(schema)
        if "type" not in schema:
            types = {name for name, own in keywords.OF_TYPE.items() if own & schema.keys()} or types
        if "number" in types:
            types.discard("integer")
        return _any_of([self._typed(name, schema, place) for name in keywords.TYPES if name in types])

    def _alternatives(self, schema: Schema, keyword: str, place: _Place) -> str | None:
        shared = {name: value for name, value in schema.items() if name != keyword}
        flat = [self._flatten(branch, place) for branch in schema[keyword]]
        branches = [(keywords.merge(shared, branch, keyword), where) for branch, where in flat]
        if keyword == "oneOf":
            # Read from the top, since a reference that is cut off for its depth still counts for a validator.
            whole = [keywords.merge(shared, self._whole(branch), keyword) for branch in schema[keyword]]
            self._charge(10 * len(whole) ** 2)
            if not all(keywords.exclusive(*pair, self._whole) for pair in combinations(whole, 2)):
                raise RequestError("'oneOf' cannot be enforced on branches that may overlap. Use 'anyOf'.")
        return _any_of([self.value(branch, where) for branch, where in branches])

    def _whole(self, schema: Any) -> Schema:
        return self._flatten(schema, _Place())[0]

    def _typed(self, name: str, schema: Schema, place: _Place) -> str | None:
        if name in ("object", "array"):
            if place.level == place.open_until:
                return None
            return self._object(schema, place) if name == "object" else self._array(schema, place)
        if name == "string":
            low, high = schema.get("minLength", 0), schema.get("maxLength")
            fits = high is None or low <= high
            return string_regex(low, high, schema.get("pattern"), schema.get("format")) if fits else None
        if name in ("number", "integer"):
            return number_regex({key: schema[key] for key in BOUNDS if key in schema}, integer=name == "integer")
        return "true|false" if name == "boolean" else "null"

    def _member(self, schema: Any, place: _Place) -> str | None:
        """A value in the object or array at `place`."""
        return self.value(schema, place.inside() if keywords.constraints(schema) else place.inside().opened())

    def _object(self, schema: Schema, place: _Place) -> str | None:
        comma = "," + place.inside().gap
        required, others = set(schema.get("required", ())), schema.get("additionalProperties", True)
        named = dict(schema.get("properties", {}))
        named |= {name: others for name in schema.get("required", ()) if name not in named}
        if not named and ("properties" not in schema or "additionalProperties" in schema):
            value = self._member(others, place)
            body = value and _separated(f"{ANY_STRING}: ?{value}", comma, 1, None)
            return place.enclose("{", body, "}", may_be_empty=True)
        members = []
        for name, member in named.items():
            if (value := self._member(member, place)) is not None:
                members.append((f"{_literal(name)}: ?{value}", name in required))
            elif name in required:
                return None
        return place.enclose("{", _some(members, comma) if members else None, "}", may_be_empty=not required)

    def _array(self, schema: Schema, place: _Place) -> str | None:
        comma = "," + place.inside().gap
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        heads = [self._member(item, place) for item in schema.get("prefixItems", [])[:high]]
        if None in heads:
            high = heads.index(None)
            del heads[high:]
        item = None if high == len(heads) else self._member(schema.get("items", True), place)
        high = len(heads) if item is None else high
        if high is not None and low > high:
            return None
        body = item and _separated(item, comma, max(low - len(heads), 1), high and high - len(heads))
        for count, head in reversed(list(enumerate(heads, 1))):
            body = head if body is None else f"{head}{repeat(comma + body, int(count < low), 1)}"
        return place.enclose("[", body, "]", may_be_empty=low == 0)


def _literal(value: Any) -> str:
    return escape(json.dumps(value, ensure_ascii=False))


def _any_of(options: Sequence[str | None]) -> str | None:
    possible = [option for option in options if option is not None]
    return either(possible) if possible else None


def _separated(item: str, comma: str, low: int, high: int | None) -> str:
    return item + repeat(comma + item, low - 1, high and high - 1)


def _some(members: Sequence[tuple[str, bool]], comma: str) -> str:
    """At least one of the members, in order, with all those that are marked as required."""
    first = next((index for index, (_, required) in enumerate(members) if required), None)
    if first is not None:
        before = "".join(f"(?:{member}{comma})?" for member, _ in members[:first])
        return before + members[first][0] + _following(members[first + 1 :], comma)
    if len(members) == 1:
        return members[0][0]
    # Any member may be the one with no comma before it. Halving keeps that from taking quadratic space.
    left, right = members[: len(members) // 2], members[len(members) // 2 :]
    return either([_some(left, comma) + _following(right, comma), _some(right, comma)])


def _following(members: Sequence[tuple[str, bool]], comma: str) -> str:
    return "".join(comma + member if required else f"(?:{comma}{member})?" for member, required in members)
