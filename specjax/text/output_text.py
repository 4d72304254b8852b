"""A sample's text as it grows, up to the first stop string."""

from collections.abc import Sequence

from specjax.text.detokenizer import Detokenizer
from specjax.text.thoughts import ThoughtTracker


class Text:
    """A special token gives no text, but a stop string that holds its name sees it. None sees the `thoughts`."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        *,
        include_stop: bool,
        thoughts: ThoughtTracker | None = None,
    ) -> None:
        self._thoughts = thoughts
        self._detokenizer = detokenizer
        self._stops = [_Stop(string) for string in stops]
        self._include_stop = include_stop
        self._taken: list[str] = []
        self._start = 0  # of what has not been taken
        self._fresh = ""
        self._ended = False

    @property
    def whole(self) -> str:
        return "".join(self._taken) + self._fresh

    def push(self, token: int, *, may_stop: bool) -> str | None:
        """Add a token. If it completes a stop string, end there and return that string."""
        piece = self._detokenizer.push([token])
        length = self._start + len(self._fresh)
        self._fresh += piece
        if not self._stops:
            return None
        if self._thoughts and self._thoughts.stage != "answer":
            skipped = self._thoughts.skip(piece)
            may_stop &= self._thoughts.stage != "undecided"
            if skipped or self._thoughts.stage == "thoughts":
                self._stops = [_Stop(stop.string) for stop in self._stops]
                piece = piece[skipped:]
                length += skipped
                if not piece:
                    return None
        if piece:
            starts = [(stop.read(piece, range(length, length + len(piece))), stop.string) for stop in self._stops]
        else:
            name = self._detokenizer.special_name(token)
            naming = [stop for stop in self._stops if name and name in stop.string]
            starts = [(stop.read(name, [length] * len(name)), stop.string) for stop in naming]
        found = [(start, string) for start, string in starts if start is not None]
        if not (found and may_stop):
            return None
        start, string = min(found)
        self._fresh = self._fresh[: start - self._start] + (string if self._include_stop else "")
        self._ended = True
        return string

    def end(self) -> None:
        if not self._ended:
            self._fresh += self._detokenizer.flush()
            self._ended = True

    def take(self) -> str:
        """What has not been taken yet, less any ending that may still become a stop string."""
        doubtful = [] if self._ended else [stop.places[0] - self._start for stop in self._stops if stop.places]
        piece = self._fresh[: min(doubtful, default=None)]
        self._fresh = self._fresh[len(piece) :]
        self._start += len(piece)
        self._taken.append(piece)
        return piece


class _Stop:
    """A stop string, and how much of it the output ends with."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.places: list[int] = []  # where in the text each character of that much is

    def read(self, piece: str, places: Sequence[int]) -> int | None:
        """Where in the text the string starts, if this piece completes it."""
        seen = self.string[: len(self.places)] + piece
        places = [*self.places, *places]
        begun = seen.find(self.string[0], max(len(seen) - len(self.string) + 1, 0))
        while begun >= 0 and not self.string.startswith(seen[begun:]):
            begun = seen.find(self.string[0], begun + 1)
        self.places = places[begun:] if begun >= 0 else []
        found = seen.find(self.string)
        return places[found] if found >= 0 else None
