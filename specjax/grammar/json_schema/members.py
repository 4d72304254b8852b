"""The schemas that a case has for each property of an object, and for each item of an array."""

from collections.abc import Callable
from typing import Any

from specjax.grammar.json_schema.case import Case
from specjax.grammar.json_schema.document import Document
from specjax.grammar.json_schema.keywords import Keywords
from specjax.grammar.json_schema.strings import Strings


class Members:
    """An `unevaluated` keyword is taken to cover all that `$ref` and `allOf` beside it do not. It may cover less."""

    def __init__(self, document: Document, strings: Strings) -> None:
        self._document = document
        self._strings = strings

    def of_name(self, case: Case, name: str, *, sure: bool = False) -> list[Any]:
        """All that a validator may apply to the property, or only those that it is `sure` to."""

        def surely(pattern: str) -> bool:
            return name in self._strings.matching(pattern)

        def maybe(pattern: str) -> bool:
            return name in self._strings.matching(pattern, widest=True)

        if sure:
            return [schema for part in case.parts for schema in _applied(part, name, surely, maybe)]
        return self.of_key(case, name, maybe, surely)

    def of_key(
        self, case: Case, name: str | None, applies: Callable[[str], bool], covers: Callable[[str], bool]
    ) -> list[Any]:
        """For a name, or for those that the case does not have. The functions say how each pattern stands to it."""
        schemas = [schema for part in case.parts for schema in _applied(part, name, applies, covers)]
        for part in case.parts:
            if "unevaluatedProperties" in part and not any(
                _applied(each, name, covers, covers) for each in self._beside(part)
            ):
                schemas.append(part["unevaluatedProperties"])
        return schemas

    def has_other_names(self, case: Case) -> bool:
        """Whether properties are written that it does not name."""
        if case.joined("patternProperties") or case.counts("Properties")[0] > len(case.names):
            return True
        if case.joined("properties") or case.required:
            return False
        return bool(case.all("additionalProperties")) or not case.all("properties")

    def of_index(self, case: Case, index: int) -> list[Any]:
        schemas = [schema for part in case.parts for schema in _at(part, index)]
        for part in case.parts:
            if "unevaluatedItems" in part and not any(_at(each, index) for each in self._beside(part)):
                schemas.append(part["unevaluatedItems"])
        return schemas

    def _beside(self, part: Keywords) -> list[Keywords]:
        return [part, *self._document.sure_parts(*part.get("allOf", ()), part.get("$ref", True))]


def _applied(
    part: Keywords, name: str | None, applies: Callable[[str], bool], covers: Callable[[str], bool]
) -> list[Any]:
    patterns = part.get("patternProperties", {})
    schemas = [schema for pattern, schema in patterns.items() if applies(pattern)]
    if name in part.get("properties", ()):
        return [part["properties"][name], *schemas]
    if "additionalProperties" in part and not any(map(covers, patterns)):
        schemas.append(part["additionalProperties"])
    return schemas


def _at(part: Keywords, index: int) -> list[Any]:
    if index < len(part.get("prefixItems", ())):
        return [part["prefixItems"][index]]
    return [part["items"]] if "items" in part else []
