"""What every format of tool calls can do."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from specjax.errors import RequestError
from specjax.text.parsers.pattern import ArgumentsOf, Chain, Either, Json, Pattern, Regex, TextThrough, TextWithout
from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner

type Schema = Mapping[str, Any]
type Schemas = Mapping[str, Schema | None]  # by a tool's name. None takes any arguments


class ToolFormat(abc.ABC):
    frames_replies: ClassVar[bool] = False  # whether a reply that calls nothing is written in it too
    has_special_tags: ClassVar[bool] = False  # whether it needs the text of every special token

    @abc.abstractmethod
    def read(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[None]:
        """The rest of a reply."""

    @abc.abstractmethod
    def reply(self, tools: Schemas, answer: Pattern | None, *, required: bool, parallel: bool) -> Pattern:
        """Valid calls or, unless one is required, an answer, which by default is any text."""

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Names and arguments as the model would have written them, for a template that has no place for calls."""
        raise RequestError("This model's chat template has no place for a message's tool_calls.")


@dataclasses.dataclass(frozen=True)
class TaggedCalls(ToolFormat):
    """Calls stand among the content, after a tag."""

    opener: str  # without one, calls count only where no content has come before
    closer: str

    def read(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[None]:
        if not self.opener:
            yield from scan.spaces(out.content)
        while not self.opener or (yield from scan.until([self.opener], out.content)):
            scan.record()
            called = yield from self._read_calls(scan, out, tools)
            if not called:
                out.content(self.opener + scan.recorded())
            scan.stop_recording()
            if not (called or self.opener):
                break
        yield from scan.rest(out.content)

    def reply(self, tools: Schemas, answer: Pattern | None, *, required: bool, parallel: bool) -> Pattern:
        calls = self._calls(tools, parallel=parallel)
        if required:
            return Chain(self.opener, calls)
        if answer is not None:
            return Either(Chain(self.opener, calls), answer)
        if not self.opener:
            return Either(calls, self._text(tools))
        return Either(Chain(TextThrough(self.opener), calls), TextWithout(self.opener))

    @abc.abstractmethod
    def _read_calls(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
        """What follows an opener. Returns whether it was a call."""

    @abc.abstractmethod
    def _calls(self, tools: Schemas, *, parallel: bool) -> Pattern:
        """What follows the first opener."""

    def _text(self, tools: Schemas) -> Pattern:
        """With no opener, the texts that cannot be taken for a call."""
        return Regex(r"[^{ \t\r\n](?s:.*)")

    def _read_closer(self, scan: Scanner, out: Pieces) -> Reading[None]:
        if self.closer:
            spaces: list[str] = []
            yield from scan.spaces(spaces.append)
            if not (yield from scan.take(self.closer, or_cut_short=True)):
                out.content("".join(spaces))


def begin_call(scan: Scanner, out: Pieces, name: str) -> None:
    scan.stop_recording()
    out.call(name)


def json_arguments(name: str, schema: Schema | None) -> Pattern:
    return "{}" if schema == {} else ArgumentsOf(name, Json({"type": "object", **(schema or {})}, is_whole=True))
