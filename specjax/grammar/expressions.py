"""What every kind of grammar is translated to: expressions over bytes, with rules that may call each other."""

import dataclasses
from collections.abc import Iterable

UNBOUNDED = 2**30  # as a count
ALL_BYTES = (1 << 256) - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Byte:
    members: int  # a bit for each value


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    parts: tuple["Expression", ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    options: tuple["Expression", ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat:
    body: "Expression"
    low: int = 0
    high: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Paths from node 0. An edge is an expression and the node that it leads to, or None for the end."""

    edges: list[list[tuple["Expression", int | None]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Count:
    """Passes if the counter of the rule that it stands in is from `low` to `high`, and adds to it."""

    add: int
    low: int = 0
    high: int = UNBOUNDED
    enough: int = UNBOUNDED  # larger counts are all alike


class WordBreak:
    """Passes unless the bytes on both sides of it are letters, digits or underscores."""


@dataclasses.dataclass(eq=False)
class Rule:
    """Its body may be set later, and may hold the rule itself."""

    name: str
    body: "Expression" = Choice(())
    # No text of a closed rule begins another, as its last byte is a bracket or the like. It can have a stack frame.
    closed: bool = False
    is_guess: bool = False  # whether it may turn out not to be closed
    # Above 0 if it has a counter: how far that is followed in states, while another rule may fit the text too.
    counted_in_states: int = 0


type Expression = bytes | Byte | Series | Choice | Repeat | Graph | Count | WordBreak | Rule

NOTHING = Choice(())
ANY_BYTE = Byte(ALL_BYTES)


def series(*parts: Expression) -> Expression:
    return parts[0] if len(parts) == 1 else Series(parts)


def choice(options: Iterable[Expression]) -> Expression:
    listed = tuple(options)
    return listed[0] if len(listed) == 1 else Choice(listed)


def optional(body: Expression) -> Expression:
    return Choice((b"", body))


def one_of(values: Iterable[int]) -> Byte:
    return Byte(sum(1 << value for value in set(values)))
