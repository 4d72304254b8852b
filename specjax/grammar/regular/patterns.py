"""The language of a regex in Python's syntax.

A lookahead asks that the rest of the text fit two things at once. So a state is not a set of places in the regex, but
a formula over them: any of some terms, each of which is all of some places and negated formulas.
"""

import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from specjax.errors import RequestError
from specjax.grammar.limits import Budget, check_length
from specjax.grammar.regular import charsets
from specjax.grammar.regular.charsets import EVERYTHING, Charset
from specjax.grammar.regular.language import Language, explore

type Parsed = _parser.SubPattern
type _Term = frozenset[int | _Formula]
type _Formula = frozenset[_Term]

_TRUE: _Formula = frozenset([frozenset()])
_END_OF_TEXT, _ANY_REST = 0, 1  # the first two places
_STARTS = [(_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_BEGINNING_STRING)]
_ENDS = [(_parser.AT, _parser.AT_END), (_parser.AT, _parser.AT_END_STRING)]
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)
_NEWLINE = charsets.of_text("\n")
_REFUSED = {
    "ASSERT": "a lookbehind",
    "ASSERT_NOT": "a lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": "a word boundary",
}


def parse(pattern: str, budget: Budget) -> Parsed:
    check_length(pattern, "its regex")
    budget.spend(len(pattern))
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise RequestError(f"The regex is not valid: {error}.") from None


def language_of(parsed: Parsed, budget: Budget, *, anywhere: bool = False, widest: bool = False) -> Language:
    """The texts that match as a whole, or that hold a match `anywhere`.

    They match in every common dialect. The `widest` language has the texts that match in any.
    """
    places = _Places(budget)
    start = places.sequence(parsed, parsed.state.flags, _ANY_REST if anywhere else _END_OF_TEXT, widest)
    if anywhere:
        start = places.add("either", [start])
        places.all[start][1].append(places.add("character", EVERYTHING, start))
    return explore(places.formula(start, True), places.moves, _holds_at_end, budget)


def whole_matches(pattern: str, budget: Budget) -> Language:
    return language_of(parse(pattern, budget), budget)


def take_lengths(parsed: Parsed) -> tuple[int, int | None]:
    """Where one count sets the length, free it in place, and return the lengths that it gave.

    That is so in `^id-[a-z]{1,900}$`, and after `^(?=.{1,900}$)`.
    """
    if len(parsed) > 1 and parsed[0] in _STARTS and parsed[1][0] is _parser.ASSERT and parsed[1][1][0] > 0:
        ahead = parsed[1][1][1]
        if len(ahead) > 1 and ahead[-1] in _ENDS and not ahead[1:].getwidth()[0] and _counts_characters(ahead[0]):
            kind, (least, most, body) = ahead[0]
            ahead.data = [(kind, (0, _parser.MAXREPEAT, body)), ahead[-1]]
            return least, most
    anchored = len(parsed) > 1 and parsed[0] in _STARTS and parsed[-1] in _ENDS
    varying = [index for index in range(len(parsed)) if len(set(parsed[index : index + 1].getwidth())) > 1]
    if not anchored or len(varying) != 1 or not _counts_characters(parsed[varying[0]]):
        return 0, None
    kind, (least, _, body) = parsed[varying[0]]
    shortest, longest = parsed.getwidth()
    parsed[varying[0]] = kind, (min(least, 1), _parser.MAXREPEAT, body)
    return shortest, longest


def _counts_characters(item: tuple[Any, Any]) -> bool:
    kind, value = item
    return kind in _REPEATS and value[1] != _parser.MAXREPEAT and value[2].getwidth() == (1, 1)


class _Places:
    """A regex as a graph. Each place is a kind and its arguments, the last of which is usually the next place."""

    def __init__(self, budget: Budget) -> None:
        self.all: list[tuple[Any, ...]] = [("end",), ("rest",)]
        self._budget = budget
        self._formulas: dict[tuple[int, bool], _Formula] = {}
        self._unfinished: set[tuple[int, bool]] = set()

    def add(self, *place: Any) -> int:
        self._budget.spend(3)
        self.all.append(place)
        return len(self.all) - 1

    def sequence(self, items: Sequence[tuple[Any, Any]], flags: int, then: int, widest: bool) -> int:
        self._budget.spend(3)
        for kind, value in reversed(list(items)):
            then = self._item(kind, value, flags, then, widest)
        return then

    def _item(self, kind: Any, value: Any, flags: int, then: int, widest: bool) -> int:
        if kind is _parser.SUBPATTERN:
            _, added, removed, body = value
            flags &= ~re.ASCII.value if added & re.UNICODE else ~0
            return self.sequence(body, (flags | added) & ~removed, then, widest)
        if kind is _parser.BRANCH:
            return self.add("either", [self.sequence(branch, flags, then, widest) for branch in value[1]])
        if kind in _REPEATS:
            return self._repeat(*value, flags=flags, then=then, widest=widest)
        if kind is _parser.FAILURE:
            return self.add("either", [])
        if kind in (_parser.ASSERT, _parser.ASSERT_NOT) and value[0] > 0:
            negated = kind is _parser.ASSERT_NOT
            return self.add("both", self.sequence(value[1], flags, _ANY_REST, widest != negated), negated, then)
        if (kind, value) in _STARTS:
            return self.add("start", then)
        if (kind, value) in _ENDS:
            end = _END_OF_TEXT
            if widest and value is _parser.AT_END:  # Python's $ also matches before a last line break
                end = self.add("either", [end, self.add("character", _NEWLINE, end)])
            return self.add("both", end, False, then)
        if kind.name in _REFUSED:
            raise RequestError(f"The regex has {_REFUSED[kind.name]}, which a grammar cannot enforce.")
        return self.add("character", _members(kind, tuple(value) if kind is _parser.IN else value, flags, widest), then)

    def _repeat(self, low: int, high: int, body: Parsed, *, flags: int, then: int, widest: bool) -> int:
        place = then
        if high == _parser.MAXREPEAT:
            place = self.add("either", [then])
            self.all[place][1].append(self.sequence(body, flags, place, widest))
        else:
            for _ in range(high - low):
                place = self.add("either", [then, self.sequence(body, flags, place, widest)])
        for _ in range(low):
            place = self.sequence(body, flags, place, widest)
        return place

    def formula(self, place: int, at_start: bool) -> _Formula:
        """What the rest of the text must fit, from a place on. Only places that read a character or end are in it."""
        key = place, at_start
        if key in self._unfinished:  # a loop that has read nothing
            return frozenset()
        if key in self._formulas:
            return self._formulas[key]
        self._unfinished.add(key)
        terms: set[_Term] = set()
        queue = [place]
        seen = {place}
        for current in queue:
            following = []
            match self.all[current]:
                case ("either", options):
                    following = options
                case ("start", then):
                    following = [then] * at_start
                case ("both", ahead, negated, then):
                    first = self.formula(ahead, at_start)
                    if negated:
                        first = _negation(first)
                    elif len(first) > 1:  # as one atom, it does not multiply the terms
                        first = _negation(_negation(first))
                    terms |= self._both(first, self.formula(then, at_start))
                case ("rest",):
                    terms |= _TRUE
                case _:
                    terms.add(frozenset([current]))
            queue += [each for each in following if each not in seen]
            seen.update(following)
        self._budget.spend(2 * len(queue))
        self._unfinished.remove(key)
        if not self._unfinished:
            self._formulas[key] = _any(terms)
        return _any(terms)

    def moves(self, formula: _Formula) -> Iterator[tuple[Charset, _Formula]]:
        reading = [place for place in _places_in(formula) if place != _END_OF_TEXT]
        sets = dict.fromkeys(sorted({EVERYTHING, *(self.all[place][1] for place in reading)}), 0)
        sets = {members: index for index, members in enumerate(sets)}
        numbers = [(place, sets[self.all[place][1]]) for place in reading]
        for members, bits in charsets.partition(tuple(sets)):
            self._budget.spend(2 + len(reading) // 4)
            if after := self._after(formula, {place for place, number in numbers if bits >> number & 1}):
                yield members, after

    def _after(self, formula: _Formula, matching: set[int]) -> _Formula:
        """What is left of a formula after a character that these places read."""
        terms: set[_Term] = set()
        for term in formula:
            if any(isinstance(atom, int) and atom not in matching for atom in term):
                continue
            parts = [
                self.formula(self.all[atom][2], False)
                if isinstance(atom, int)
                else _negation(self._after(atom, matching))
                for atom in term
            ]
            left = functools.reduce(self._both, parts or [_TRUE])
            terms |= left
            self._budget.spend(2 + sum(map(len, parts)) // 8)
        self._budget.spend(len(formula) // 2)
        return _any(terms)

    def _both(self, first: _Formula, second: _Formula) -> _Formula:
        self._budget.spend(1 + sum(map(len, first)) * len(second) // 2 + len(first) * sum(map(len, second)) // 2)
        return frozenset(one | other for one in first for other in second)


def _any(terms: set[_Term]) -> _Formula:
    return _TRUE if frozenset() in terms else frozenset(terms)


def _negation(formula: _Formula) -> _Formula:
    if formula == _TRUE:
        return frozenset()
    return frozenset([frozenset([formula])]) if formula else _TRUE


def _places_in(formula: _Formula) -> Iterable[int]:
    for term in formula:
        for atom in term:
            yield from [atom] if isinstance(atom, int) else _places_in(atom)


def _holds_at_end(formula: _Formula) -> bool:
    return any(
        all(atom == _END_OF_TEXT if isinstance(atom, int) else not _holds_at_end(atom) for atom in term)
        for term in formula
    )


@functools.lru_cache(maxsize=1024)
def _members(kind: Any, value: Any, flags: int, widest: bool) -> Charset:
    if kind is _parser.ANY:
        return EVERYTHING if flags & re.DOTALL else charsets.difference(EVERYTHING, _NEWLINE)
    if kind is _parser.IN:
        return charsets.of_class(value, flags, widest=widest)
    negation = [(_parser.NEGATE, None)] if kind is _parser.NOT_LITERAL else []
    return charsets.of_class([*negation, (_parser.LITERAL, value)], flags, widest=widest)
