"""A schema's text, and what its references point to. Nothing is ever fetched."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from specjax.errors import RequestError
from specjax.grammar.json_schema.keywords import Derived, Keywords, constraints
from specjax.grammar.limits import Budget, check_length

_DATA = ("enum", "const", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")
_ROOT = "file:///schema.json"  # any address will do that others can be relative to


def json_text(value: Mapping[str, Any] | str, what: str = "schema") -> str:
    """One spelling for a value. Keys keep their order, as that is the order of the output."""
    try:
        if isinstance(value, str):
            check_length(value, f"the {what}")
            value = json.loads(value)
        text = json.dumps(dict(value) if isinstance(value, Mapping) else value, allow_nan=False)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The {what} is not valid JSON: {error}.") from None
    check_length(text, f"the {what}")
    return text


class Document:
    """Schemas are told apart by identity, so it keeps all that it has seen."""

    def __init__(self, root: Any, budget: Budget) -> None:
        self._budget = budget
        self._by_text: dict[str, Keywords] = {}
        dialect = str(root.get("$schema", "")) if isinstance(root, dict) else ""
        self._id_sets_base = "draft-03" in dialect or "draft-04" in dialect
        self._root = root
        self._by_address: dict[str, Any] = {_ROOT: root}
        self._bases: dict[int, str] = {}
        self._keywords: dict[int, tuple[Any, Keywords]] = {}
        try:
            self._index(root, _ROOT)
        except ValueError as error:
            raise RequestError(f"The schema has an id that is not an address: {error}.") from None
        self._has_several_bases = len(set(self._bases.values())) > 1

    def keywords(self, schema: Any) -> Keywords:
        """Its `constraints`, where a `$ref` is the schema that it points to."""
        if id(schema) not in self._keywords:
            self._keywords[id(schema)] = schema, schema if isinstance(schema, Derived) else self._read(schema)
        return self._keywords[id(schema)][1]

    def _read(self, schema: Any) -> Keywords:
        """Equal keywords are one object, and so come to share their states."""
        kept = constraints(schema)
        text = json.dumps(kept)
        self._budget.spend(8 + len(text) // 32)
        if "$ref" in kept:
            kept["$ref"] = self._follow(kept["$ref"], self._bases.get(id(schema), _ROOT))
        if '"$ref"' in text and self._has_several_bases:
            return kept
        return self._by_text.setdefault(text, kept)

    def sure_parts(self, *schemas: Any) -> list[Keywords]:
        """The keywords of these schemas, and of all that they hold in `$ref` and `allOf`."""
        parts: dict[int, Keywords] = {}
        pending = list(schemas[::-1])
        while pending:
            schema = pending.pop()
            if id(schema) not in parts:
                part = parts[id(schema)] = self.keywords(schema)
                pending += [part["$ref"]] if "$ref" in part else []
                pending += part.get("allOf", [])[::-1]
        return list(parts.values())

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, list):
            for each in value:
                self._index(each, base)
        if not isinstance(value, dict):
            return
        for keyword in ("id", "$id"):
            if isinstance(value.get(keyword), str):
                address = _joined(base, value[keyword]).removesuffix("#")
                self._by_address.setdefault(address, value)
                # In the drafts that have `id`, whatever stands beside `$ref` is ignored.
                if keyword == "$id" or value is self._root or (self._id_sets_base and "$ref" not in value):
                    base = urldefrag(address).url
                    self._by_address.setdefault(base, value)
        if isinstance(value.get("$anchor"), str):
            self._by_address.setdefault(f"{base}#{value['$anchor']}", value)
        if "$ref" in value:
            self._bases[id(value)] = base
        for keyword, member in value.items():
            if keyword not in _DATA and isinstance(member, dict | list):
                self._index(list(member.values()) if keyword in _BY_NAME and isinstance(member, dict) else member, base)

    def _follow(self, reference: str, base: str) -> Any:
        try:
            address = _joined(base, reference)
        except ValueError:
            raise RequestError(f"The '$ref' {reference!r} is not an address.") from None
        resource, _, pointer = address.partition("#")
        if address in self._by_address:
            return self._by_address[address]
        if resource not in self._by_address:
            raise RequestError(f"The '$ref' {reference!r} is not local. It must point into the same schema.")
        # Many schemas give their parts ids, and still mean a pointer to start at the top.
        for target in (self._by_address[resource], self._root) if pointer[:1] in ("", "/") else ():
            try:
                for step in unquote(pointer).split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(name) if isinstance(target, list) else name]
                return target
            except (LookupError, TypeError, ValueError):
                continue
        raise RequestError(f"The '$ref' {reference!r} points to nothing in the schema.")


def _joined(base: str, reference: str) -> str:
    """`urljoin` does not join a fragment to an address such as a URN."""
    return base + reference if reference[:1] in ("#", "") else urljoin(base, reference)
