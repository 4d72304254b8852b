"""Reads both notations, which differ in little but their tokens."""

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from specjax.errors import RequestError
from specjax.grammar.context_free.common import COMMON
from specjax.grammar.expressions import Expression, Repeat, Rule, WordBreak, choice, series
from specjax.grammar.limits import Budget
from specjax.grammar.regular import charsets, patterns, utf8
from specjax.grammar.regular.language import shortest_matches

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COUNTS = r"(?P<counts>\{\s*\d*\s*(?:,\s*\d*\s*)?\}|~\s*\d+(?:\s*\.\.\s*\d+)?)"
_GBNF = re.compile(
    rf"(?P<skip>\s+|#.*)|(?P<head>[\w-]+)\s*::=|(?P<name>[\w-]+)|(?P<string>{_STRING})"
    rf"|(?P<set>\[(?:[^\]\\]|\\.)*\]|\.)|{_COUNTS}|(?P<mark>[()|*+?])"
)
_LARK = re.compile(
    r"(?P<skip>\s+|(?://|#).*|->\s*\w+)|[?!]*(?P<head>\w+)(?:\.-?\d+)?[ \t]*:|(?P<name>\w+)"
    rf"|(?P<range>{_STRING}\s*\.\.\s*{_STRING})|(?P<string>{_STRING}i?)|(?P<regex>/(?:[^/\\]|\\.)+/[imsux]*)"
    rf"|(?P<json>%json)\s*|(?P<import>%import[^\n#/]*)|(?P<ignore>%ignore)|{_COUNTS}|(?P<mark>[()\[\]|*+?])"
)
_IMPORT = re.compile(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))\s*")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", '"': '"', "\\": "\\", "[": "[", "]": "]"}
_LAZY = re.compile(r"(?<!\\)[*+]\?")
_SUFFIXES = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class _Token(NamedTuple):
    kind: str
    value: Any
    offset: int


@dataclasses.dataclass(frozen=True)
class Notation:
    start: Expression
    rules: list[Rule]


def read(text: str, budget: Budget, of_schema: Callable[[Any], Expression]) -> Notation:
    return _Reader(text, budget, of_schema).read()


class _Reader:
    def __init__(self, text: str, budget: Budget, of_schema: Callable[[Any], Expression]) -> None:
        self._text = text
        self._budget = budget
        self._of_schema = of_schema
        self._is_gbnf = bool(re.search(r"(?m)^[ \t]*[\w-]+\s*::=", text))
        self._tokens = self._tokenized()[::-1]
        self._rules: dict[str, Rule] = {}
        self._defined: set[str] = set()
        self._ignored: list[Expression] = []
        # What %ignore names may stand before every terminal. It is known only at the end.
        self._padding = Rule("%ignore") if any(token.kind == "ignore" for token in self._tokens) else None
        self._in_terminal = False

    def read(self) -> Notation:
        while (token := self._tokens.pop()).kind != "end":
            self._in_terminal = token.kind != "head" or self._is_terminal(token.value)
            if token.kind == "head":
                self._define(token.value, self._alternatives(), token)
            elif token.kind == "ignore":
                self._ignored.append(self._alternatives())
            elif token.kind == "import":
                self._import(token)
            else:
                self._fail(token.offset, "a rule should begin")
        start = self._rule("root" if self._is_gbnf else "start")
        if undefined := self._rules.keys() - self._defined:
            raise RequestError(f"The grammar is not valid: it has no rule {min(undefined)!r:.80}.")
        if self._padding is None:
            return Notation(start, list(self._rules.values()))
        # A lexer would read two words that touch as one.
        self._padding.body = choice([WordBreak(), Repeat(choice(self._ignored), 1)])
        return Notation(series(start, self._padding), list(self._rules.values()))

    def _tokenized(self) -> list[_Token]:
        tokens = []
        offset = 0
        while offset < len(self._text):
            match = (_GBNF if self._is_gbnf else _LARK).match(self._text, offset)
            if match is None or match.lastgroup is None:
                self._fail(offset, "this is not known")
            value, end = match[match.lastgroup], match.end()
            if match.lastgroup == "json":
                try:
                    value, end = json.JSONDecoder().raw_decode(self._text, end)
                except ValueError:
                    self._fail(offset, "a JSON schema should follow")
            if match.lastgroup != "skip":
                tokens.append(_Token(value if match.lastgroup == "mark" else match.lastgroup, value, offset))
            offset = end
        return [*tokens, _Token("end", "", offset)]

    def _fail(self, offset: int, cause: str) -> NoReturn:
        line = self._text.count("\n", 0, offset) + 1
        notation = "GBNF" if self._is_gbnf else "Lark"
        found = self._text[offset : offset + 20]
        raise RequestError(f"The grammar is not valid {notation}: on line {line}, at {found!r}, {cause}.")

    def _is_terminal(self, name: str) -> bool:
        return not self._is_gbnf and name.lstrip("_")[:1].isupper()

    def _rule(self, name: str) -> Rule:
        return self._rules.setdefault(name, Rule(name))

    def _define(self, name: str, body: Expression, token: _Token) -> None:
        if name in self._defined:
            self._fail(token.offset, f"{name} is defined again")
        self._defined.add(name)
        self._rule(name).body = body

    def _import(self, token: _Token) -> None:
        match = _IMPORT.fullmatch(token.value)
        names = re.findall(r"\w+", match[1] or match[3]) if match else []
        if match is None or not COMMON.keys() >= set(names):
            self._fail(token.offset, "only the terminals of `common` can be imported")
        for name in names:
            self._define(match[2] or name, self._regex(COMMON[name]), token)

    def _alternatives(self) -> Expression:
        options = [self._series()]
        while self._tokens[-1].kind == "|":
            self._tokens.pop()
            options.append(self._series())
        return choice(options)

    def _series(self) -> Expression:
        parts = []
        while self._tokens[-1].kind in ("name", "string", "range", "set", "regex", "json", "(", "["):
            part = self._atom(self._tokens.pop())
            while self._tokens[-1].kind in ("counts", *_SUFFIXES):
                token = self._tokens.pop()
                part = Repeat(part, *(_SUFFIXES.get(token.kind) or self._counts(token)))
            parts.append(part)
        return series(*parts)

    def _counts(self, token: _Token) -> tuple[int, int | None]:
        numbers = [part.strip() for part in re.split(r",|\.\.", token.value.strip("{}~"))]
        if max(map(len, numbers)) > 9 or (numbers[-1] and int(numbers[0] or 0) > int(numbers[-1])):
            self._fail(token.offset, "the counts are not a range")
        return int(numbers[0] or 0), int(numbers[-1]) if numbers[-1] else None

    def _atom(self, token: _Token) -> Expression:
        if token.kind in ("(", "["):
            body = self._alternatives()
            closer = ")" if token.kind == "(" else "]"
            if (found := self._tokens.pop()).kind != closer:
                self._fail(found.offset, f"a {closer} should come")
            return body if token.kind == "(" else Repeat(body, 0, 1)
        if token.kind == "name" and not self._is_terminal(token.value):
            return self._rule(token.value)
        terminal = self._terminal(token)
        return terminal if self._in_terminal or self._padding is None else series(self._padding, terminal)

    def _terminal(self, token: _Token) -> Expression:
        match token.kind:
            case "name":
                return self._rule(token.value)
            case "json":
                return self._of_schema(token.value)
            case "set":
                return self._regex(f"(?s){token.value}")
            case "regex":
                pattern, _, flags = token.value[1:].rpartition("/")
                return self._regex(f"(?{flags}){pattern}" if flags else pattern)
            case "range":
                first, last = (_unquoted(string) for string in re.findall(_STRING, token.value))
                if not (len(first) == len(last) == 1 and first <= last):
                    self._fail(token.offset, "the ends are not a range of characters")
                return utf8.encoded(charsets.of_ranges([(ord(first), ord(last) + 1)]))
        if token.value.endswith("i"):
            return self._regex(f"(?i){re.escape(_unquoted(token.value[:-1]))}")
        return utf8.literal(_unquoted(token.value))

    def _regex(self, pattern: str) -> Expression:
        """A lexer takes the first match, and that of a lazy regex is the shortest."""
        language = patterns.whole_matches(pattern, self._budget)
        return (shortest_matches(language, self._budget) if _LAZY.search(pattern) else language).expression()


def _unquoted(string: str) -> str:
    def unescaped(match: re.Match[str]) -> str:
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED.get(match[1], match[0])

    return _ESCAPE.sub(unescaped, string[1:-1])
