"""What a reply is made of."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

type Kind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, its tool's name. Its arguments follow it, as JSON


class Pieces:
    """Collects what a parser finds. The white space around reasoning and before a call belongs to no piece."""

    def __init__(self) -> None:
        self._found: list[Piece] = []
        self._kind: Kind | None = None
        self._space = ""

    def reasoning(self, text: str) -> None:
        if self._kind != "reasoning":
            text = text.lstrip()
        self._spaced("reasoning", text)

    def content(self, text: str) -> None:
        if self._kind == "reasoning":
            self._space = ""
            text = text.lstrip()
        self._spaced("content", text)

    def verbatim(self, text: str) -> None:
        """Content that no call can follow, so that its white space need not wait."""
        self._kind = "content"
        self._space = ""
        self._found.append(Piece("content", text))

    def call(self, name: str) -> None:
        self._space = ""
        self._kind = "call"
        self._found.append(Piece("call", name))

    def arguments(self, text: str) -> None:
        self._found.append(Piece("arguments", text))

    def take(self, *, last: bool) -> list[Piece]:
        if last and self._space and self._kind in (None, "content"):
            self._found.append(Piece("content", self._space))
            self._space = ""
        found = joined(self._found)
        self._found = []
        return found

    def forget_space_in_reasoning(self) -> None:
        if self._kind == "reasoning":
            self._space = ""

    def _spaced(self, kind: Kind, text: str) -> None:
        words = text.rstrip()
        if words:
            before = "" if kind == "reasoning" and self._kind != kind else self._space
            self._found.append(Piece(kind, before + words))
            self._kind = kind
            self._space = ""
        self._space += text[len(words) :]


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """With neighbours of one kind made one. Each call stays its own."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in pieces:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        else:
            runs.append((kind, [text]))
    return [Piece(kind, "".join(texts)) for kind, texts in runs]
