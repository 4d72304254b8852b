"""JSON numbers."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple, Self

from specjax.grammar.expressions import Expression, Repeat, choice, optional, series
from specjax.grammar.json_schema.case import Case
from specjax.grammar.json_schema.keywords import BOUNDS, is_integer_only
from specjax.grammar.limits import Budget
from specjax.grammar.regular import charsets, patterns, utf8
from specjax.grammar.regular.charsets import Charset
from specjax.grammar.regular.language import combined, explore

_INTEGER_DIGITS = 19
_DECIMALS = 9
# Numerals of up to 15 digits stay distinct as floats, so that none is rounded onto an exclusive bound.
_FLOAT_DIGITS = 15
_COMPARISONS = dict(zip(BOUNDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))
_CHARACTERS = {character: charsets.of_text(character) for character in "0123456789."}

_DIGIT = utf8.encoded(charsets.of_text("0123456789"))
_INTEGER = series(
    optional(b"-"),
    choice([b"0", series(utf8.encoded(charsets.of_text("123456789")), Repeat(_DIGIT, 0, _INTEGER_DIGITS - 1))]),
)
_EXPONENT = series(choice([b"e", b"E"]), choice([b"", b"+", b"-"]), Repeat(_DIGIT, 1, 2))
_NUMBER = series(_INTEGER, optional(series(b".", Repeat(_DIGIT, 1))), optional(_EXPONENT))


@dataclasses.dataclass(frozen=True)
class Numbers:
    bounds: tuple[tuple[str, Fraction], ...] = ()  # each with its keyword
    step: Fraction | None = None  # of which they are multiples
    whole: bool = False
    fractional: bool = False
    others: tuple[Fraction, ...] = ()  # that are left out

    @classmethod
    def of(cls, case: Case) -> Self:
        steps = [_exact(step) for step in case.all("multipleOf")]
        return cls(
            tuple((keyword, _exact(bound)) for keyword in BOUNDS for bound in case.all(keyword)),
            functools.reduce(_common_multiple, steps) if steps else None,
            any(map(is_integer_only, case.parts)),
            bool(case.all("!integer")),
            tuple(map(_exact, case.joined("!enum"))),
        )

    def __contains__(self, number: Any) -> bool:
        value = _exact(number)
        if (self.fractional if value.denominator == 1 else self.whole) or (self.step and value % self.step):
            return False
        return all(_COMPARISONS[keyword](value, bound) for keyword, bound in self.bounds)

    def few_integers(self, most: int) -> list[int] | None:
        """All of them, if they are whole and their range holds no more than `most`."""
        low, high = self._scaled_range(0)
        if not self.whole or high - low >= most:
            return None
        return [value for value in range(low, high + 1) if value in self and value not in self.others]

    def expression(self, budget: Budget) -> Expression:
        if not (self.bounds or self.step or self.fractional or self.others):
            return _INTEGER if self.whole else _NUMBER
        step = _common_multiple(self.step or Fraction(1), Fraction(1)) if self.whole else self.step
        decimals = _DECIMALS if step is None else next(n for n in range(400) if (step * 10**n).denominator == 1)
        low, high = self._scaled_range(decimals)
        modulus = int(step * 10**decimals) if step else 1
        signs = [(b"", max(low, 0), high, 1), (b"-", max(-high, 1), -low, -1)]
        return choice(
            series(sign, self._unsigned(_Numerals(least, most, decimals, modulus), factor, budget))
            for sign, least, most, factor in signs
            if least <= most
        )

    def _unsigned(self, numerals: "_Numerals", sign: int, budget: Budget) -> Expression:
        unwanted = [r"[0-9]+(?:\.0*)?"] if self.fractional else []
        for value in (sign * other * 10**numerals.decimals for other in self.others):
            if value >= 0 and value.denominator == 1:
                whole, fraction = divmod(int(value), 10**numerals.decimals)
                digits = str(fraction).zfill(numerals.decimals).rstrip("0")
                unwanted.append(rf"{whole}\.{digits}0*" if digits else rf"{whole}(?:\.0*)?")
        outside = [patterns.whole_matches("|".join(unwanted), budget)] if unwanted else []
        start: _Whole | _Decimals = _Whole()
        return combined([explore(start, numerals.moves, numerals.accepts, budget)], outside, budget).expression()

    def _scaled_range(self, decimals: int) -> tuple[int, int]:
        """The least and the greatest value allowed, in units of the last decimal."""
        high = 10 ** (_INTEGER_DIGITS + decimals) - 1
        low = -high
        for keyword, bound in self.bounds:
            scaled = bound * 10**decimals
            if keyword in ("minimum", "exclusiveMinimum"):
                low = max(low, math.ceil(scaled) if keyword == "minimum" else math.floor(scaled) + 1)
            else:
                high = min(high, math.floor(scaled) if keyword == "maximum" else math.ceil(scaled) - 1)
        return low, high


class _Whole(NamedTuple):
    """Within the digits before the point."""

    digits: int = 0
    to_low: int = 0  # how they compare with as many digits of the bound: -1, 0 or 1
    to_high: int = 0
    rest: int = 0  # after dividing by the modulus
    is_zero: bool = False


class _Decimals(NamedTuple):
    room: int  # for so many more
    low: str  # they must be at least these, or any if it is empty
    high: str
    rest: int
    unit: int  # what the last one stood for, in units of the last that there can be, or 0 if that does not matter
    is_due: bool = False  # the point was the last character


class _Numerals:
    """An automaton for the unsigned numerals in a range. Its arguments are in units of the last decimal."""

    def __init__(self, low: int, high: int, decimals: int, modulus: int) -> None:
        self.decimals = decimals
        self._modulus = modulus
        self._low, self._low_decimals = self._digits(low)
        self._high, self._high_decimals = self._digits(high)
        # To count digits as well as remainders would take many states, for no bound that the schema has.
        self._is_open = modulus > 1 and not decimals and high == 10**_INTEGER_DIGITS - 1

    def moves(self, state: _Whole | _Decimals) -> Iterator[tuple[Charset, _Whole | _Decimals]]:
        for digit in "0123456789":
            after = self._whole_digit(state, digit) if isinstance(state, _Whole) else self._decimal(state, digit)
            if after:
                yield _CHARACTERS[digit], after
        if isinstance(state, _Whole) and (decimals := self._at_point(state)) and decimals.room:
            yield _CHARACTERS["."], decimals._replace(is_due=True)

    def accepts(self, state: _Whole | _Decimals) -> bool:
        decimals = self._at_point(state) if isinstance(state, _Whole) else state
        return decimals is not None and not (decimals.low or decimals.rest or decimals.is_due)

    def _digits(self, value: int) -> tuple[str, str]:
        whole, decimals = divmod(value, 10**self.decimals)
        return str(whole), str(decimals).zfill(self.decimals) if self.decimals else ""

    def _whole_digit(self, state: _Whole, digit: str) -> _Whole | None:
        if state.is_zero or (state.digits == len(self._high) and not self._is_open):
            return None
        rest = (10 * state.rest + int(digit)) % self._modulus
        is_zero = not state.digits and digit == "0"
        to_low = 1 if state.digits >= len(self._low) else state.to_low or _sign(digit, self._low[state.digits])
        if self._is_open:
            return _Whole(min(state.digits + 1, len(self._low)), to_low, -1, rest, is_zero)
        return _Whole(state.digits + 1, to_low, state.to_high or _sign(digit, self._high[state.digits]), rest, is_zero)

    def _at_point(self, state: _Whole) -> _Decimals | None:
        to_low = state.to_low if state.digits >= len(self._low) else -1
        to_high = state.to_high if state.digits == len(self._high) else -1
        if to_low < 0 or to_high > 0:
            return None
        return _Decimals(
            room=max(min(self.decimals, _FLOAT_DIGITS - state.digits), 0),
            low="" if to_low else self._low_decimals.rstrip("0"),
            high="" if to_high else self._high_decimals.rstrip("9"),
            rest=state.rest * 10**self.decimals % self._modulus,
            unit=10**self.decimals if self._modulus > 1 else 0,
        )

    def _decimal(self, state: _Decimals, digit: str) -> _Decimals | None:
        if not state.room or digit < state.low[:1] or digit > (state.high[:1] or "9"):
            return None
        low = state.low[1:] if state.low[:1] == digit else ""
        high = state.high[1:] if state.high[:1] == digit else ""
        unit = state.unit // 10
        return _Decimals(state.room - 1, low, high, (state.rest + int(digit) * unit) % self._modulus, unit)


def _sign(digit: str, other: str) -> int:
    return (digit > other) - (digit < other)


def _exact(number: float) -> Fraction:
    """0.1 means the decimal, not the float that is nearest to it."""
    return Fraction(number if number == int(number) else repr(number))


def _common_multiple(first: Fraction, second: Fraction) -> Fraction:
    return Fraction(math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator))
