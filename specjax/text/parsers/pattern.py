"""The shape of a reply, as a tree that a grammar can be written from. A string stands for itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Json:
    schema: Mapping[str, Any]
    is_whole: bool = False  # whether it is all of a call's arguments, and not one of them


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """A request's own grammar, as an element of a structural tag."""

    format: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class ArgumentsOf:
    """Says whose schemas those within it are."""

    tool: str
    arguments: "Pattern"


@dataclasses.dataclass(frozen=True, eq=False)
class Regex:
    regex: str


@dataclasses.dataclass(frozen=True, eq=False)
class TextWithout:
    tag: str


@dataclasses.dataclass(frozen=True, eq=False)
class TextThrough:
    """Any text, up to and with the first such tag."""

    tag: str


class Chain:
    def __init__(self, *parts: "Pattern") -> None:
        self.parts = parts


class Either:
    def __init__(self, *options: "Pattern") -> None:
        self.options = options


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat:
    """Any number of times, or none."""

    part: "Pattern"


type Pattern = str | Json | Given | ArgumentsOf | Regex | TextWithout | TextThrough | Chain | Either | Repeat


def optional(*parts: Pattern) -> Pattern:
    return Either(Chain(*parts), "")


def separated(part: Pattern, separator: str, *, many: bool = True) -> Pattern:
    return Chain(part, Repeat(Chain(separator, part))) if many else part
