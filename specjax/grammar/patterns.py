r"""Regexes in Python's syntax, rewritten with nothing but sets, groups, alternatives and counts.

outlines-core reads Rust's dialect, in which the same text can mean something else (`[a&&b]`, `\w`, `\<`), and its
errors name no cause. Parsing with Python's own parser settles both, and lets a schema's `pattern` be respelled for the
inside of a JSON string.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from specjax.errors import RequestError
from specjax.grammar import charsets
from specjax.grammar.automaton import check_length

type Item = tuple[Any, Any]
type Speller = Callable[[int], str]

_STARTS = [(_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_BEGINNING_STRING)]
_ENDS = [(_parser.AT, _parser.AT_END), (_parser.AT, _parser.AT_END_STRING)]
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)
_GROUPS = (_parser.SUBPATTERN, _parser.BRANCH)
_REFUSED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": "a word boundary, or an anchor that is not at its start or end",
}


def escape(text: str) -> str:
    """A regex that matches just `text`."""
    return re.escape(text)


def either(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(options)})"


def repeat(regex: str, low: int, high: int | None) -> str:
    return "" if high == 0 else f"(?:{regex}){{{low},{'' if high is None else high}}}"


def parse(pattern: str) -> _parser.SubPattern:
    check_length(pattern, "its regex")
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise RequestError(f"The regex is not valid: {error}.") from None


def rewrite(parsed: _parser.SubPattern, spell: Speller = charsets.spell, padding: str = "") -> str:
    """The plain form of a regex. `spell` writes a set of characters, and `padding` goes at each end with no anchor."""
    return _sequence(list(parsed), parsed.state.flags, spell, padding, padding)


def limit_length(parsed: _parser.SubPattern, low: int, high: int | None) -> bool:
    """Narrow a regex in place to the matches of `low` to `high` characters, and say whether that could be done."""
    shortest, longest = parsed.getwidth()
    anchored = len(parsed) > 1 and parsed[0] in _STARTS and parsed[-1] in _ENDS
    if low <= shortest and (high is None or (anchored and longest <= high)):
        return True
    varying = [index for index in range(len(parsed)) if len(set(parsed[index : index + 1].getwidth())) > 1]
    if not anchored or len(varying) != 1 or parsed[varying[0]][0] not in _REPEATS:
        return False
    kind, (least, most, body) = parsed[varying[0]]
    rest = shortest - least
    least, most = max(least, low - rest), most if high is None else min(most, high - rest)
    if body.getwidth() != (1, 1) or least > most:
        return False
    parsed[varying[0]] = kind, (least, most, body)
    return True


def _sequence(items: Sequence[Item], flags: int, spell: Speller, before: str | None, after: str | None) -> str:
    """`before` and `after` are the padding at an end of the whole regex, and None where no anchor may stand."""
    if items and before is not None and items[0] in _STARTS:
        return _sequence(items[1:], flags, spell, "", after)
    if items and after is not None and items[-1] in _ENDS:
        return _sequence(items[:-1], flags, spell, before, "")
    parts = [
        _item(item, flags, spell, before if index == 0 else None, after if index == len(items) - 1 else None)
        for index, item in enumerate(items)
    ]
    # A group at an end may hold an anchor, so it places the padding itself.
    opening = "" if items and items[0][0] in _GROUPS else before or ""
    closing = "" if items and items[-1][0] in _GROUPS else after or ""
    return opening + "".join(parts) + closing


def _item(item: Item, flags: int, spell: Speller, before: str | None, after: str | None) -> str:
    kind, value = item
    if kind is _parser.SUBPATTERN:
        _, added, removed, body = value
        flags &= ~re.ASCII.value if added & re.UNICODE else ~0
        return _sequence(list(body), (flags | added) & ~removed, spell, before, after)
    if kind is _parser.BRANCH:
        return either(_sequence(list(branch), flags, spell, before, after) for branch in value[1])
    if kind in _REPEATS:
        low, high, body = value
        return repeat(_sequence(list(body), flags, spell, None, None), low, None if high == _parser.MAXREPEAT else high)
    if kind.name in _REFUSED:
        raise RequestError(f"The regex has {_REFUSED[kind.name]}, which a grammar cannot enforce.")
    return _one_character(kind, tuple(value) if kind is _parser.IN else value, flags, spell)


@functools.lru_cache(maxsize=256)
def _one_character(kind: Any, value: Any, flags: int, spell: Speller) -> str:
    if kind is _parser.ANY:
        members = charsets.EVERYTHING & ~(0 if flags & re.DOTALL else 1 << ord("\n"))
    elif kind is _parser.IN:
        members = charsets.of_class(value, flags)
    else:
        negation = [(_parser.NEGATE, None)] if kind is _parser.NOT_LITERAL else []
        members = charsets.of_class([*negation, (_parser.LITERAL, value)], flags)
    if not members:
        raise RequestError("The regex has a surrogate, or a character class that matches nothing.")
    return spell(members)
