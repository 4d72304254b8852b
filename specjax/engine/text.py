"""A sample's text as it grows, up to the first stop string."""

from collections.abc import Sequence

from specjax.engine.detokenizer import Detokenizer


class Text:
    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], *, include_stop: bool) -> None:
        self._detokenizer, self._stops, self._include_stop = detokenizer, stops, include_stop
        self._overlap = max(map(len, stops), default=1) - 1
        self._taken: list[str] = []
        self._recent = ""  # the end of what was taken, where a stop string that is included may begin
        self._fresh = ""
        self._ended = False

    @property
    def whole(self) -> str:
        return "".join(self._taken) + self._fresh

    def push(self, token: int, *, may_stop: bool) -> str | None:
        """Add a token. If it completes a stop string, end there and return that string."""
        piece = self._detokenizer.push([token])
        self._fresh += piece
        if not (piece and may_stop and self._stops):
            return None
        text = self._recent + self._fresh
        old = len(text) - len(piece)
        found = [(at, stop) for stop in self._stops if (at := text.find(stop, max(old - len(stop) + 1, 0))) >= 0]
        if not found:
            return None
        at, stop = min(found)
        self._fresh, self._ended = text[len(self._recent) : at + len(stop) * self._include_stop], True
        return stop

    def end(self) -> None:
        if not self._ended:
            self._fresh, self._ended = self._fresh + self._detokenizer.flush(), True

    def take(self) -> str:
        """What has not been taken yet, less any ending that may still become a stop string."""
        cut = len(self._fresh) if self._ended or self._include_stop else self._first_doubtful()
        piece, self._fresh = self._fresh[:cut], self._fresh[cut:]
        self._taken.append(piece)
        self._recent = (self._recent + piece)[-self._overlap :] if self._overlap else ""
        return piece

    def _first_doubtful(self) -> int:
        text = self._fresh
        starts = range(max(len(text) - self._overlap, 0), len(text))
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
