"""Regexes for JSON numbers."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import groupby

from specjax.grammar.patterns import either

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

_INTEGER_DIGITS = 19
_DECIMALS = 9
# Numerals of up to 15 digits stay distinct as floats, so that none is rounded onto an exclusive bound.
_FLOAT_DIGITS = 15
_INTEGER = f"-?(?:0|[1-9][0-9]{{0,{_INTEGER_DIGITS - 1}}})"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?"


def number_regex(bounds: Mapping[str, float], *, integer: bool) -> str | None:
    """The numerals within `bounds`, which has keys from BOUNDS, or None if there are none."""
    if not bounds:
        return _INTEGER if integer else _NUMBER
    options: list[str] = []
    for decimals in range(1 if integer else _DECIMALS + 1):
        low, high = _scaled_range(bounds, decimals)
        options += _numerals(max(low, 0), high, decimals)
        options += [f"-{numeral}" for numeral in _numerals(max(-high, 1), -low, decimals)]
    return either(options) if options else None


def _scaled_range(bounds: Mapping[str, float], decimals: int) -> tuple[int, int]:
    """The least and the greatest value allowed, in units of the last decimal."""
    high = 10 ** (_FLOAT_DIGITS if decimals else _INTEGER_DIGITS) - 1
    low = -high
    for keyword, bound in bounds.items():
        # A bound of 0.1 means the decimal, not the float that is nearest to it.
        scaled = Fraction(bound if bound == int(bound) else repr(bound)) * 10**decimals
        if keyword in ("minimum", "exclusiveMinimum"):
            low = max(low, math.ceil(scaled) if keyword == "minimum" else math.floor(scaled) + 1)
        else:
            high = min(high, math.floor(scaled) if keyword == "maximum" else math.ceil(scaled) - 1)
    return low, high


def _numerals(low: int, high: int, decimals: int) -> Iterator[str]:
    """Cover a range of natural numbers by blocks: a fixed prefix, a range for one digit, and then any digits."""
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        prefix, first = divmod(low // 10**free, 10)
        last = min(9, first + (high - low + 1) // 10**free - 1)
        digits = [*(str(prefix) if prefix else ""), f"[{first}-{last}]", *["[0-9]"] * free]
        if decimals:
            digits = ["0"] * (decimals + 1 - len(digits)) + digits
            digits.insert(-decimals, r"\.")
        runs = ((digit, len(list(run))) for digit, run in groupby(digits))
        yield "".join(digit if count == 1 else f"{digit}{{{count}}}" for digit, count in runs)
        low += (last - first + 1) * 10**free
