"""Sets of characters, as the code points at which their ranges begin and end."""

import bisect
import functools
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import regex

from specjax.errors import RequestError

type Charset = tuple[int, ...]  # the first member of a range, one past its last, and so on

_END = sys.maxunicode + 1
_LAST_CASED = 0x1EFFF
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}

EVERYTHING: Charset = (0, 0xD800, 0xE000, _END)  # UTF-8 cannot hold surrogates


def ranges(members: Charset) -> Iterator[tuple[int, int]]:
    return zip(members[::2], members[1::2], strict=True)


def of_ranges(spans: Iterable[tuple[int, int]]) -> Charset:
    edges: list[int] = []
    for start, end in sorted(spans):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        elif start < end:
            edges += [start, end]
    return tuple(edges)


def of_text(text: str) -> Charset:
    return of_ranges((ord(character), ord(character) + 1) for character in text)


def has(members: Charset, code: int) -> bool:
    return bisect.bisect(members, code) % 2 == 1


def union(*sets: Charset) -> Charset:
    return sets[0] if len(sets) == 1 else of_ranges(span for members in sets for span in ranges(members))


def difference(members: Charset, others: Charset) -> Charset:
    return _inverse(union(_inverse(members), others))


def intersection(members: Charset, others: Charset) -> Charset:
    return difference(members, _inverse(others))


def _inverse(members: Charset) -> Charset:
    return of_ranges(ranges((0, *members, _END)))


@functools.lru_cache(maxsize=1024)
def partition(sets: tuple[Charset, ...]) -> list[tuple[Charset, int]]:
    """The characters of these sets, in blocks that are in the same ones. A block has a bit for each of those."""
    toggles: dict[int, int] = defaultdict(int)
    for index, members in enumerate(sets):
        for edge in members:
            toggles[edge] ^= 1 << index
    blocks: dict[int, list[int]] = defaultdict(list)
    inside = 0
    for edge in sorted(toggles):
        blocks[inside].append(edge)
        inside ^= toggles[edge]
        blocks[inside].append(edge)
    return [(tuple(edges), bits) for bits, edges in blocks.items() if bits]


def of_class(items: Sequence[tuple[Any, Any]], flags: int, *, widest: bool) -> Charset:
    r"""The members of a parsed `[...]`.

    Dialects differ on whether \d, \s and \w go beyond ASCII, so a character has to match under both readings, or for
    the `widest` set under either.
    """
    spans = []
    categories = []
    negated = False
    for kind, value in items:
        if kind.name == "NEGATE":
            negated = True
        elif kind.name == "CATEGORY":
            categories.append(value.name)
        else:
            spans.append((value[0], value[1] + 1) if kind.name == "RANGE" else (value, value + 1))
    listed = of_ranges(spans)
    if flags & re.IGNORECASE:
        listed = union(listed, _other_cases(listed, flags & re.ASCII))
    readings = []
    for reading in {re.ASCII.value, flags & re.ASCII if categories else re.ASCII.value}:
        members = union(listed, *(_category(name, reading) for name in categories))
        readings.append(difference(EVERYTHING, members) if negated else intersection(EVERYTHING, members))
    return functools.reduce(union if widest else intersection, readings)


def as_class(members: Charset) -> str:
    """What stands between the brackets of a regex for this set."""
    return "".join(f"\\U{start:08x}-\\U{end - 1:08x}" for start, end in ranges(members))


@functools.lru_cache(maxsize=64)
def with_property(name: str) -> Charset:
    """Such as `L` or `Script=Greek`."""
    try:
        return _runs(regex.finditer(rf"\p{{{name}}}+", _every_character()))
    except regex.error:
        raise RequestError(f"The regex is not valid: Unicode has no property {name!r:.40}.") from None


@functools.cache
def long_assigned() -> Charset:
    """The characters that Python's own tables know. Newer ones have no properties for many a checker."""
    assigned = np.fromiter(map("Cn".__ne__, map(unicodedata.category, _every_character())), bool)
    return tuple(np.flatnonzero(np.diff(assigned, prepend=False, append=False)).tolist())


@functools.cache
def _category(name: str, flags: int) -> Charset:
    members = _runs(re.finditer(f"{_CATEGORIES[name.rpartition('_')[2]]}+", _every_character(), flags))
    return _inverse(members) if "_NOT_" in name else members


def _runs(matches: Iterable[Any]) -> Charset:
    return tuple(edge for match in matches for edge in match.span())


@functools.cache
def _every_character() -> str:
    return np.arange(_END, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _other_cases(members: Charset, flags: int) -> Charset:
    return of_text("".join(re.findall(f"[{as_class(members)}]", _cased(), flags | re.IGNORECASE))) if members else ()


@functools.cache
def _cased() -> str:
    return "".join(character for character in map(chr, range(_LAST_CASED)) if character.lower() != character.upper())
