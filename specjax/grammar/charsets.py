"""Sets of characters, as integers with one bit for each code point."""

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_LAST_CASED = 0x1EFFF
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}


def span(low: int, high: int) -> int:
    return (1 << high + 1) - (1 << low)


# UTF-8 cannot hold surrogates.
EVERYTHING = span(0, sys.maxunicode) & ~span(0xD800, 0xDFFF)


def of_class(items: Sequence[tuple[Any, Any]], flags: int) -> int:
    r"""The members of a parsed `[...]`.

    Dialects differ on whether \d, \s and \w go beyond ASCII, so a character has to match under both readings.
    """
    listed, categories, negated = 0, [], False
    for kind, value in items:
        if kind.name == "NEGATE":
            negated = True
        elif kind.name == "CATEGORY":
            categories.append(value.name)
        else:
            listed |= span(*value) if kind.name == "RANGE" else 1 << value
    if flags & re.IGNORECASE:
        listed |= _other_cases(listed, flags & re.ASCII)
    result = EVERYTHING
    for reading in {re.ASCII.value, flags & re.ASCII}:
        members = listed
        for name in categories:
            category = _category(name.rpartition("_")[2], reading)
            members |= EVERYTHING & ~category if "_NOT_" in name else category
        result &= ~members if negated else members
    return result


def spell(members: int) -> str:
    """A regex for one character of a set that is not empty, which Python and Rust read alike."""
    if members.bit_count() == 1:
        return _character(members.bit_length() - 1)
    ranges = (_character(low) + (f"-{_character(high)}" if high > low else "") for low, high in _ranges(members))
    return f"[{''.join(ranges)}]"


def _character(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _ranges(members: int) -> Iterator[tuple[int, int]]:
    edges = members ^ members << 1
    while edges:
        end = edges.bit_length() - 1
        edges ^= 1 << end
        start = edges.bit_length() - 1
        edges ^= 1 << start
        yield start, end - 1


@functools.cache
def _category(name: str, flags: int) -> int:
    every = np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return sum(span(run.start(), run.end() - 1) for run in re.finditer(f"{_CATEGORIES[name]}+", every, flags))


def _other_cases(members: int, flags: int) -> int:
    matches = re.findall(spell(members), _cased(), flags | re.IGNORECASE) if members else []
    return sum(1 << ord(character) for character in matches)


@functools.cache
def _cased() -> str:
    return "".join(character for character in map(chr, range(_LAST_CASED)) if character.lower() != character.upper())
