"""A reply's text, as reasoning, content and calls."""

from specjax.text.parsers.calls.base import Schemas, ToolFormat
from specjax.text.parsers.pieces import Piece, Pieces
from specjax.text.parsers.reasoning import ReasoningFormat
from specjax.text.parsers.scanner import Reading, Scanner


class ReplyParser:
    """Takes a reply in parts. Its pieces join to the same ones wherever the reply was cut.

    Whatever turns out not to be a call of one of the `tools` is content. `said` is the start of the reply, where the
    prompt holds it: an opening tag, or an unfinished message.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        tools: Schemas,
        *,
        parallel: bool = True,
        said: str = "",
    ) -> None:
        self.calls = 0
        self._parallel = parallel
        self._scan = Scanner()
        self._out = Pieces()
        self._reading = self._read(reasoning, tool_format, tools)
        self._carried: list[Piece] = []
        self._repeated = 0  # characters of content that the prompt holds, and that the parser has yet to give
        if said:
            before = self._advance(said, last=False)
            whole = ReplyParser(reasoning, tool_format, tools).push(said, last=True)
            self._repeated = _content_length(whole) - _content_length(before)
            self._carried = _open_call(before)
            self._out.forget_space_in_reasoning()

    def push(self, text: str, *, last: bool) -> list[Piece]:
        kept = []
        for piece in self._advance(text, last=last):
            self.calls += piece.kind == "call"
            if self._parallel or self.calls < 2 or piece.kind not in ("call", "arguments"):
                kept.append(piece)
        return kept

    def _advance(self, text: str, *, last: bool) -> list[Piece]:
        self._scan.feed(text, last=last)
        next(self._reading, None)
        pieces = self._out.take(last=last)
        if pieces and self._carried:
            pieces = [*self._carried, *pieces] if pieces[0].kind == "arguments" else pieces
            self._carried = []
        if pieces and self._repeated:
            kind, text = pieces[0]
            if kind == "content":
                pieces[:1] = [Piece(kind, text[self._repeated :])] if text[self._repeated :] else []
            self._repeated = max(self._repeated - len(text), 0) if kind == "content" and not pieces else 0
        return pieces

    def _read(self, reasoning: ReasoningFormat | None, tool_format: ToolFormat | None, tools: Schemas) -> Reading[None]:
        if tool_format and tool_format.frames_replies:
            yield from tool_format.read(self._scan, self._out, tools)
            return
        spaces = (yield from reasoning.read(self._scan, self._out)) if reasoning else ""
        if tool_format and tools:
            self._out.content(spaces)
            yield from tool_format.read(self._scan, self._out, tools)
        else:
            if spaces:
                self._out.verbatim(spaces)
            yield from self._scan.rest(self._out.verbatim)


def _content_length(pieces: list[Piece]) -> int:
    return sum(len(piece.text) for piece in pieces if piece.kind == "content")


def _open_call(pieces: list[Piece]) -> list[Piece]:
    """A call that the prompt began is given whole, if the reply goes on with it."""
    starts = [index for index, piece in enumerate(pieces) if piece.kind == "call"]
    return pieces[starts[-1] :] if starts and pieces[-1].kind in ("call", "arguments") else []
