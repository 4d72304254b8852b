"""What a schema says of a value, for the formats that do not write arguments as JSON.

Only plain shapes are spelled in such a format's own way. Anything else is held to its schema as JSON, which their
parsers read too.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.text.parsers.calls.base import Schema
from specjax.text.parsers.pattern import Json

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *_DEFINITIONS}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MOST_REFERENCES = 8


class Value(NamedTuple):
    """A part of a schema, with the whole that its references point into."""

    schema: Any
    root: Schema

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that validate, behind any reference to a definition."""
        schema = self.schema
        for _ in range(_MOST_REFERENCES):
            if not isinstance(schema, Mapping):
                break
            own = {name: value for name, value in schema.items() if name not in _ANNOTATIONS}
            schema = self._defined(own["$ref"]) if own.keys() == {"$ref"} else None
            if schema is None:
                return own
        return {} if schema is True else {"not": {}}

    @property
    def options(self) -> list["Value"]:
        """The members of a union, or itself."""
        keywords = self.keywords
        if keywords.keys() == {"anyOf"} and isinstance(keywords["anyOf"], list) and keywords["anyOf"]:
            return [Value(option, self.root) for option in keywords["anyOf"]]
        if keywords.keys() == {"type"} and isinstance(keywords["type"], list) and keywords["type"]:
            return [Value({"type": name}, self.root) for name in keywords["type"]]
        return [self]

    @property
    def is_any_string(self) -> bool:
        return self.keywords == {"type": "string"}

    @property
    def strings(self) -> list[str] | None:
        """Its values, if it is a choice between strings."""
        keywords = self.keywords
        if keywords.pop("type", "string") != "string":
            return None
        listed = [keywords["const"]] if keywords.keys() == {"const"} else keywords.get("enum")
        are_strings = isinstance(listed, list) and listed and all(isinstance(each, str) for each in listed)
        return listed if are_strings and len(keywords) == 1 else None

    @property
    def items(self) -> "Value | None":
        """What it holds, if it is a list of any length."""
        keywords = self.keywords
        is_list = keywords.keys() == {"type", "items"} and keywords["type"] == "array"
        return Value(keywords["items"], self.root) if is_list and isinstance(keywords["items"], Mapping) else None

    @property
    def fields(self) -> list[tuple[str, "Value", bool]] | None:
        """Each property's name and value, and whether it is required, if it is an object with no other rules."""
        keywords = self.keywords
        properties = keywords.pop("properties", None)
        required = keywords.pop("required", [])
        keywords.pop("additionalProperties", None)
        if keywords not in ({}, {"type": "object"}) or not isinstance(properties, Mapping):
            return None
        if not isinstance(required, list) or not all(isinstance(name, str) and name in properties for name in required):
            return None
        if not all(name.replace("-", "_").isidentifier() for name in properties):
            return None
        if not all(isinstance(schema, Mapping) for schema in properties.values()):
            return None
        return [(name, Value(schema, self.root), name in required) for name, schema in properties.items()]

    def child(self, name: str) -> "Value":
        properties = self.keywords.get("properties")
        return Value(properties.get(name, True) if isinstance(properties, Mapping) else True, self.root)

    def has_type_of(self, value: Any) -> bool:
        """Whether its type could fit. Other keywords are not checked."""
        for option in self.options:
            declared = option.keywords.get("type")
            names = declared if isinstance(declared, list) else [declared]
            if declared is None or _TYPES.get(type(value), "null") in [
                "number" if n == "integer" else n for n in names
            ]:
                return True
        return False

    def as_json(self) -> Json:
        return Json({**{name: self.root[name] for name in _DEFINITIONS if name in self.root}, **self.schema})

    def _defined(self, reference: Any) -> Any:
        start, _, name = str(reference).removeprefix("#/").partition("/")
        definitions = self.root.get(start) if start in _DEFINITIONS else None
        return definitions.get(name) if isinstance(definitions, Mapping) else None


def can_be_split(schema: Schema) -> bool:
    """Whether each part means the same beside the definitions alone, with no reference to the rest of the whole."""
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, Mapping):
            reference = part.get("$ref")
            if isinstance(reference, str) and not reference.startswith(tuple(f"#/{name}/" for name in _DEFINITIONS)):
                return False
            pending += part.values()
        elif isinstance(part, list):
            pending += part
    return True
