"""Reads a text that is still arriving.

A parser is a generator that yields whenever it needs more. It never sees where the text was cut, so a stream and a
whole reply parse alike.
"""

import re
from collections.abc import Callable, Generator, Iterable

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")
_OUTSIDE_STRINGS = re.compile(r'["{}]')
_INSIDE_STRINGS = re.compile(r'["\\]')


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._recorded: list[str] | None = None

    def feed(self, text: str, *, last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = last

    def record(self) -> None:
        """Keep what is read from here on, as it may turn out to be content."""
        self._recorded = []

    def recorded(self) -> str:
        return "".join(self._recorded or ())

    def stop_recording(self) -> None:
        self._recorded = None

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *tags: str, or_cut_short: bool = False) -> Reading[str | None]:
        """Read the tag that comes next, if any does. `or_cut_short` also reads the start of one that ends the text."""
        longest = max(map(len, tags), default=0)
        while True:
            ahead = self._text[self._at : self._at + longest]
            begun = next((tag for tag in tags if tag.startswith(ahead) and tag != ahead), None)
            if begun is None or self._ended:
                break
            yield
        found = max((tag for tag in tags if ahead.startswith(tag)), key=len, default=None)
        if found is None and begun and or_cut_short:
            self._advance(len(self._text), discard)
            return begun
        self._advance(self._at + len(found or ""), discard)
        return found

    def spaces(self, sink: Sink = discard) -> Reading[None]:
        yield from self.up_to(_NOT_SPACE, sink)

    def until(self, tags: Iterable[str], sink: Sink) -> Reading[str | None]:
        """Pass on all that comes before the first of these tags, and read the tag. None if the text ends first."""
        tags = tuple(tags)
        starts = re.compile("|".join(re.escape(tag[0]) for tag in tags) or "(?!)")
        while (yield from self.up_to(starts, sink)):
            if found := (yield from self.take(*tags)):
                return found
            self._advance(self._at + 1, sink)
        return None

    def up_to(self, character: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Pass on all that comes before such a character. Returns it, unread, or nothing at the end."""
        while not (match := character.search(self._text, self._at)):
            self._advance(len(self._text), sink)
            if self._ended:
                return ""
            yield
        self._advance(match.start(), sink)
        return match[0]

    def rest(self, sink: Sink) -> Reading[None]:
        yield from self.until((), sink)

    def json_string(self, sink: Sink) -> Reading[None]:
        """Pass on a JSON string, from its first quote to its last."""
        self._advance(self._at + 1, sink)
        while found := (yield from self.up_to(_INSIDE_STRINGS, sink)):
            self._advance(self._at + 1, sink)
            if found == '"':
                return
            escaped = yield from self.peek()
            self._advance(self._at + len(escaped), sink)

    def json_brace(self, sink: Sink) -> Reading[str]:
        """Pass on JSON through its next brace, and return that brace."""
        while (found := (yield from self.up_to(_OUTSIDE_STRINGS, sink))) == '"':
            yield from self.json_string(sink)
        self._advance(self._at + len(found), sink)
        return found

    def json_object(self, sink: Sink, depth: int) -> Reading[None]:
        """Pass on JSON until this many open braces have closed."""
        while depth and (brace := (yield from self.json_brace(sink))):
            depth += 1 if brace == "{" else -1

    def _advance(self, to: int, sink: Sink) -> None:
        text = self._text[self._at : to]
        self._at = to
        if text:
            if self._recorded is not None:
                self._recorded.append(text)
            sink(text)
