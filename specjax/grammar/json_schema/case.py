"""Values of one type that fit several sets of keywords at once."""

import dataclasses
import functools
from typing import Any

from specjax.grammar.json_schema.keywords import Keywords, identity, type_of


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """Whatever its parts say through `anyOf`, `not` and their like has been added to them, and is not read again."""

    type: str
    parts: tuple[Keywords, ...]

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def joined(self, keyword: str) -> list[Any]:
        """The items of the lists, or the keys of the objects, that it has for this keyword."""
        return [item for items in self.all(keyword) for item in items]

    def counts(self, what: str) -> tuple[int, int | None]:
        return max(self.all(f"min{what}"), default=0), min(self.all(f"max{what}"), default=None)

    @functools.cached_property
    def listed(self) -> list[Any] | None:
        """The values that are in every `enum`, or None if there is none. Other keywords may rule some out."""
        lists = [[None]] if self.type == "null" else [[True, False]] if self.type == "boolean" else []
        lists = self.all("enum") + lists
        if not lists:
            return None
        kept = set.intersection(*({identity(value) for value in values} for values in lists))
        kept -= set(map(identity, self.joined("!enum")))
        values = {identity(value): value for value in lists[0] if type_of(value) == self.type}
        return [value for key, value in values.items() if key in kept]

    @functools.cached_property
    def required(self) -> set[str]:
        return set(self.joined("required"))

    @functools.cached_property
    def names(self) -> dict[str, None]:
        """The properties that it names and does not rule out, in their order."""
        absent = set(self.joined("!absent"))
        return {name: None for name in (*self.joined("properties"), *self.joined("required")) if name not in absent}
