"""Regexes for JSON strings."""

import json

from specjax.errors import RequestError
from specjax.grammar import charsets, patterns
from specjax.grammar.patterns import either, escape, repeat

_MUST_ESCAPE = charsets.span(0, 0x1F) | 1 << ord('"') | 1 << ord("\\")
_CHARACTER = r'[^"\\\x00-\x1f]|\\["\\/bfnrt]'
_HEX = "[0-9a-fA-F]"
# Surrogates come only in pairs, or the parsed string could not be encoded again.
_BY_NUMBER = rf"\\u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
ANY_STRING = f'"(?:{_CHARACTER}|{_BY_NUMBER})*"'

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_MINUTE})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*"
_IN_URI = f"(?:[-A-Za-z0-9._~!$&'()*+,;=:@/?]|%{_HEX}{{2}})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@(?:{_LABEL}\.)+[A-Za-z]{{2,}}",
    # Bounded, so that it fits under the maxLength that pydantic gives a URL.
    "uri": f"https?://[A-Za-z0-9][-A-Za-z0-9.]{{0,62}}(?::[0-9]{{1,4}})?(?:[/?#]{_IN_URI}{{0,200}})?",
}


def string_regex(low: int, high: int | None, pattern: str | None, format_name: str | None) -> str:
    """A quoted string of `low` to `high` characters, in which `pattern` is found or which has the format."""
    if format_name is not None:
        if pattern is not None:
            raise RequestError("'pattern' cannot be enforced together with 'format'.")
        if format_name not in _FORMATS:
            raise RequestError(f"The 'format' {format_name!r} cannot be enforced. These can: {', '.join(_FORMATS)}.")
        pattern = f"^{_FORMATS[format_name]}$"
    if pattern is None:
        # Each counted character has its own states, so those go without \u, which would double them.
        return ANY_STRING if (low, high) == (0, None) else f'"{repeat(_CHARACTER, low, high)}"'
    parsed = patterns.parse(pattern)
    if not patterns.limit_length(parsed, low, high):
        keyword = "format" if format_name else "pattern"
        raise RequestError(f"'minLength' and 'maxLength' cannot be enforced together with this '{keyword}'.")
    return f'"{patterns.rewrite(parsed, _spell, padding=repeat(_CHARACTER, 0, None))}"'


def _spell(members: int) -> str:
    """One character of the set, as JSON writes it. Rare control characters are left out if there are others."""
    plain = [charsets.spell(members & ~_MUST_ESCAPE)] if members & ~_MUST_ESCAPE else []
    escaped = [character for character in '"\\\b\f\n\r\t' if members & 1 << ord(character)]
    if not plain and not escaped:
        escaped = [chr(code) for code in range(0x20) if members & 1 << code]
    options = plain + [escape(json.dumps(character)[1:-1]) for character in escaped]
    return either(options) if escaped else plain[0]
