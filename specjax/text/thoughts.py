"""Where in a reply the answer begins."""

from typing import Literal

_SPACES = " \t\r\n"


class ThoughtTracker:
    """Takes a reply in pieces. With no `start` tag, it begins inside the thoughts."""

    def __init__(self, start: str | None, end: str) -> None:
        self._start = start or ""
        self._end = end
        self.stage: Literal["undecided", "thoughts", "space", "answer"] = "undecided" if start else "thoughts"
        self._held = ""

    def skip(self, piece: str) -> int:
        """How much of this piece is the thoughts, their tags, or the white space after them."""
        text = self._held + piece
        if self.stage == "undecided":
            text = self._held = text.lstrip(_SPACES)
            if not text.startswith(self._start):
                if not self._start.startswith(text):
                    self.stage, self._held = "answer", ""
                return 0
            self.stage, text = "thoughts", text.removeprefix(self._start)
        if self.stage == "thoughts":
            thought, end, text = text.partition(self._end)
            self._held = "" if end else thought[-len(self._end) :]
            self.stage = "space" if end else "thoughts"
        if self.stage == "space" and (text := text.lstrip(_SPACES)):
            self.stage = "answer"
        return len(piece) - len(text)
