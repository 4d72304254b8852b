"""Characters as bytes."""

import functools
from collections import defaultdict

from specjax.errors import RequestError
from specjax.grammar.expressions import Expression, choice, one_of, series
from specjax.grammar.regular import charsets
from specjax.grammar.regular.charsets import Charset

# For each number of bytes that follow the first: the code points, and the first byte's fixed bits.
_FORMS = [((0, 0x80), 0), ((0x80, 0x800), 0xC0), ((0x800, 0x10000), 0xE0), ((0x10000, 0x110000), 0xF0)]
_FOLLOWING = 0x80


def literal(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise RequestError("The grammar has a surrogate, which UTF-8 cannot hold.") from None


@functools.lru_cache(maxsize=1024)
def encoded(members: Charset) -> Expression:
    """One character of the set. Equal endings are one object, and so come to share their states."""
    members = charsets.intersection(members, charsets.EVERYTHING)
    endings: dict[tuple[Charset, int], Expression] = {}

    def ending(codes: Charset, count: int) -> Expression:
        if codes == (0, 64**count):
            return _any_ending(count)
        if (codes, count) not in endings:
            endings[codes, count] = choice(options(codes, count - 1, _FOLLOWING))
        return endings[codes, count]

    def options(codes: Charset, following: int, fixed_bits: int) -> list[Expression]:
        size = 64**following
        rests: dict[int, list[int]] = defaultdict(list)
        for start, end in charsets.ranges(codes):
            for first in range(start // size, (end - 1) // size + 1):
                rests[first] += [max(start - first * size, 0), min(end - first * size, size)]
        firsts = defaultdict(list)
        for first, rest in rests.items():
            firsts[tuple(rest)].append(fixed_bits | first)
        return [series(one_of(values), ending(rest, following)) for rest, values in firsts.items()]

    return choice(
        option
        for following, (codes, fixed_bits) in enumerate(_FORMS)
        for option in options(charsets.intersection(members, codes), following, fixed_bits)
    )


@functools.cache
def _any_ending(count: int) -> Expression:
    return series(one_of(range(_FOLLOWING, _FOLLOWING + 64)), _any_ending(count - 1)) if count else b""
