"""A regex in the syntax of ECMA-262, which JSON Schema's patterns have, rewritten in Python's."""

import re

from specjax.grammar.limits import too_large
from specjax.grammar.regular import charsets

_PIECE = re.compile(
    r"\\[pP]\{[\w= -]*\}|\\u\{[0-9a-fA-F]{1,6}\}|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\c[A-Za-z]|\\k<\w+>|\\.|.",
    re.DOTALL,
)
_PROPERTY = re.compile(r"\\[pP]\{")
_MOST_PROPERTIES = 32  # each is written out, in up to thousands of characters
_GROUP_NAME = re.compile(r"\(\?<[\w$]+>")
_SHARED_ESCAPES = "dDsSwWbBfnrtv0123456789"
# ECMA-262 reads these as letters, but whoever writes them means the anchors of other dialects.
_ANCHORS = {r"\A": r"\A", r"\Z": r"\Z", r"\z": r"\Z"}
_OUTSIDE = {".": r"[^\n\r\u2028\u2029]", "[]": r"[^\x00-\U0010ffff]", "[^]": r"[\x00-\U0010ffff]", "{,": r"\{,"}


def as_python(pattern: str, *, widest: bool = False) -> str:
    """Where checkers differ, on a dot or on a character that is new in Unicode, the `widest` reading takes more."""
    if len(_PROPERTY.findall(pattern)) > _MOST_PROPERTIES:
        raise too_large(f"a pattern has more than {_MOST_PROPERTIES} Unicode properties")
    parts = []
    position = 0
    members: list[str] | None = None  # of the class that is open
    while position < len(pattern):
        piece = _piece(pattern, position, in_class=members is not None)
        position += len(piece)
        if members is None:
            if piece in ("[", "[^"):
                members = []
            parts.append(piece if piece == "." and widest else _outside(piece, widest))
        elif piece == "]":
            parts += [_members(members, widest != (parts[-1] == "[^")), "]"]
            members = None
        else:
            members.append(piece)
    return "".join(parts)


def _piece(pattern: str, position: int, *, in_class: bool) -> str:
    if not in_class:
        for piece in ("[^]", "[]", "[^", "{,"):
            if pattern.startswith(piece, position):
                return piece
        if name := _GROUP_NAME.match(pattern, position):
            return name[0]
    match = _PIECE.match(pattern, position)
    assert match is not None
    return match[0]


def _outside(piece: str, widest: bool) -> str:
    if piece in _OUTSIDE or piece in _ANCHORS:
        return (_OUTSIDE | _ANCHORS)[piece]
    if piece.startswith("(?<"):
        return "("
    if piece.startswith(r"\k<"):
        return r"\1"  # refused, as every backreference is
    if not piece.startswith("\\"):
        return piece
    return f"[{_escape(piece, widest)}]" if _is_property(piece) else _escape(piece, widest)


def _members(pieces: list[str], widest: bool) -> str:
    """A hyphen beside a set of characters is itself."""
    written: list[str] = []
    for index, piece in enumerate(pieces):
        beside = pieces[max(index - 1, 0) : index + 2]
        if piece == "-" and not any(_is_property(each) or each.lower() in (r"\d", r"\s", r"\w") for each in beside):
            written.append("-" if not written or written[-1] != "-" else r"\-")
        else:
            written.append(_escape(piece, widest) if piece.startswith("\\") else re.escape(piece))
    return "".join(written)


def _is_property(piece: str) -> bool:
    return piece[:3] in (r"\p{", r"\P{")


def _escape(piece: str, widest: bool) -> str:
    if _is_property(piece):
        members = charsets.with_property(piece[3:-1])
        members = members if piece[1] == "p" else charsets.difference(charsets.EVERYTHING, members)
        return charsets.as_class(members if widest else charsets.intersection(members, charsets.long_assigned()))
    if piece.startswith(r"\u{"):
        return f"\\U{int(piece[3:-1], 16):08x}"
    if len(piece) == len(r"\ud83d\ude00"):
        return bytes.fromhex(piece.replace(r"\u", "")).decode("utf-16-be")
    if len(piece) == len(r"\cJ"):
        return f"\\x{ord(piece[2]) % 32:02x}"
    return re.escape(piece[1]) if len(piece) == 2 and piece[1] not in _SHARED_ESCAPES else piece
