"""JSON strings."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

from specjax.grammar.expressions import NOTHING, UNBOUNDED, Count, Expression, Graph, Repeat, Rule, choice, series
from specjax.grammar.json_schema import formats
from specjax.grammar.json_schema.case import Case
from specjax.grammar.limits import Budget
from specjax.grammar.regular import charsets, ecma, patterns, utf8
from specjax.grammar.regular.charsets import EVERYTHING, Charset
from specjax.grammar.regular.language import ANY_TEXT, Language, combined, of_lengths, of_texts

_MUST_ESCAPE = charsets.union((0, 0x20), charsets.of_text('"\\'))
_HEX = "[0-9a-fA-F]"
# Surrogates come only in pairs, or the parsed string could not be encoded again.
_RARE_ESCAPES = rf"\\(?:/|u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}})"
_COUNTED_IN_STATES = 128
_SHORT = 4  # a least length up to this takes no counter


class Texts(NamedTuple):
    language: Language
    low: int = 0
    high: int | None = None

    def __contains__(self, text: object) -> bool:
        assert isinstance(text, str)
        return self.low <= len(text) and (self.high is None or len(text) <= self.high) and text in self.language


class Strings:
    """What it has made once, it gives again, so that equal strings are one rule."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.matching = functools.cache(self._matching)
        self._texts = functools.cache(self._new_texts)
        self.rule = functools.cache(self._rule)

    def texts(self, case: Case, *, listed: bool = False) -> Texts:
        """The strings of a case. To check those that it has `listed`, formats are left out: ours are too narrow."""
        names = () if listed else tuple(name for name in case.all("format") if name in formats.FORMATS)
        others = tuple(text for text in case.joined("!enum") if isinstance(text, str))
        return self._texts(
            tuple(case.all("pattern")), names, tuple(case.all("!pattern")), others, *case.counts("Length")
        )

    def spelled_out(self, texts: Texts) -> Language:
        """With the lengths as states."""
        return combined([texts.language, of_lengths(texts.low, texts.high, self._budget)], [], self._budget)

    def _matching(self, pattern: str, *, widest: bool = False) -> Language:
        parsed = patterns.parse(ecma.as_python(pattern, widest=widest), self._budget)
        return patterns.language_of(parsed, self._budget, anywhere=True, widest=widest)

    def _new_texts(
        self,
        wanted: tuple[str, ...],
        names: tuple[str, ...],
        unwanted: tuple[str, ...],
        others: tuple[str, ...],
        low: int,
        high: int | None,
    ) -> Texts:
        lengths = [(low, high), *((0, formats.LONGEST.get(name)) for name in names)]
        inside = []
        for pattern in wanted:
            parsed = patterns.parse(ecma.as_python(pattern), self._budget)
            lengths.append(patterns.take_lengths(parsed))
            inside.append(patterns.language_of(parsed, self._budget, anywhere=True))
        outside = [self.matching(pattern, widest=True) for pattern in unwanted]
        outside += [of_texts(others, self._budget)] if others else []
        language = combined([*inside, *(_fixed(formats.FORMATS[name]) for name in names)], outside, self._budget)
        if not language and formats.WIDER.keys() & names:
            wider = [_fixed(formats.WIDER.get(name, formats.FORMATS[name])) for name in names]
            language = combined([*inside, *wider], outside, self._budget)
        highs = [high for _, high in lengths if high is not None and high < UNBOUNDED]
        return Texts(language, max(low for low, _ in lengths), min(highs, default=None))

    def _rule(self, texts: Texts) -> Expression:
        language, low, high = texts
        if not language or (high is not None and max(low, language.shortest[0]) > high) or low > language.longest[0]:
            return NOTHING
        low = low if low > language.shortest[0] else 0
        high = high if high is not None and high < language.longest[0] else None
        spell = _any_character if language is ANY_TEXT else _character
        # The lengths of a language can have gaps, but none wider than it has states.
        has_gaps = low and high is not None and high - low < len(language.edges) - 1
        if has_gaps or (high is None and 0 < low <= _SHORT):
            language = self.spelled_out(Texts(language, low, high))
        elif low or high is not None:
            counted = _counted(language, low, high, spell)
            return Rule("a string", series(b'"', counted), closed=True, counted_in_states=_COUNTED_IN_STATES)
        body = Repeat(spell(EVERYTHING)) if language is ANY_TEXT else language.expression(spell)
        return Rule("a string", series(b'"', body, b'"'), closed=True)


def _counted(language: Language, low: int, high: int | None, spell: Callable[[Charset], Expression]) -> Graph:
    """Up to the closing quote. A character is allowed only if the string can still end at a length that is."""
    nodes: list[list[tuple[Expression, int | None]]] = []
    for edges, accepts in zip(language.edges, language.accepting, strict=True):
        nodes.append([(series(Count(0, low), b'"'), None)] if accepts else [])
        for members, target in edges:
            least = max(low - 1 - language.longest[target], 0)
            most = UNBOUNDED if high is None else high - 1 - language.shortest[target]
            count = Count(1, least, most, enough=low if high is None else UNBOUNDED)
            nodes[-1].append((series(count, spell(members)), target))
    return Graph(nodes)


@functools.cache
def _fixed(pattern: str) -> Language:
    """One of our own, which costs no grammar anything."""
    return patterns.whole_matches(pattern, Budget())


@functools.cache
def _any_character(members: Charset) -> Expression:
    """In every way that JSON can write it."""
    return choice([_character(members), _fixed(_RARE_ESCAPES).expression()])


@functools.lru_cache(maxsize=1024)
def _character(members: Charset) -> Expression:
    """One character of the set, as JSON writes it. Rare control characters are left out if there are others."""
    plain = charsets.difference(members, _MUST_ESCAPE)
    escaped = [character for character in '"\\\b\f\n\r\t' if charsets.has(members, ord(character))]
    if not plain and not escaped:
        escaped = [chr(code) for code in range(0x20) if charsets.has(members, code)]
    options = [utf8.encoded(plain)] if plain else []
    if escaped:
        options.append(series(b"\\", choice(json.dumps(character)[2:-1].encode() for character in escaped)))
    return choice(options)
