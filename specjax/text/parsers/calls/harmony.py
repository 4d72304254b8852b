"""gpt-oss writes a reply as messages, each with a channel and perhaps a recipient. This is OpenAI's Harmony format."""

import dataclasses
import re

from specjax.text.parsers.calls.base import Schemas, ToolFormat, json_arguments
from specjax.text.parsers.pattern import Chain, Either, Pattern, Regex, TextThrough, optional
from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner

START = "<|start|>assistant"
FINAL = "<|channel|>final<|message|>"
_BODY = "<|message|>"
_END = "<|end|>"
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


@dataclasses.dataclass(frozen=True)
class HarmonyCalls(ToolFormat):
    """A call ends the turn, with a token that is an EOS, so there is one in a reply."""

    frames_replies = True

    def read(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[None]:
        while (yield from self._read_message(scan, out, tools)):
            pass

    def reply(self, tools: Schemas, answer: Pattern | None, *, required: bool, parallel: bool) -> Pattern:
        """Reasoning ends before the next message's start, and a reply with none begins after it."""
        options = [self._call(tools)] if tools else []
        if not required:
            declared = "<|channel|>final <|constrain|>json<|message|>"
            options.append(Chain(FINAL, Regex("(?s:.*)")) if answer is None else Chain(Either(FINAL, declared), answer))
        return Chain(optional(START), Either(*options))

    def _read_message(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
        """Returns whether another follows."""
        letters: list[str] = []
        has_body = yield from scan.until([_BODY], letters.append)
        header = "".join(letters)
        channel = _CHANNEL.search(header)
        recipient = _RECIPIENT.search(header)
        if not has_body:
            if not (header.startswith("<|") or channel or recipient):  # the model has left its format out
                out.content(header)
            return False
        name = recipient[1].removeprefix("functions.") if recipient else None
        if name is not None and name in tools:
            out.call(name)
            sink = out.arguments
        else:
            sink = out.reasoning if channel and channel[1] == "analysis" else out.content
        return bool((yield from scan.until([_END], sink)))

    def _call(self, tools: Schemas) -> Pattern:
        kind = Either(" <|constrain|>json", "<|constrain|>json", " json", "")
        calls = []
        for name, schema in tools.items():
            recipient = f" to=functions.{name}"
            header = Either(f"<|channel|>commentary{recipient}", f"{recipient}<|channel|>commentary")
            calls.append(Chain(header, kind, _BODY, json_arguments(name, schema)))
        preamble = optional(f"<|channel|>commentary{_BODY}", TextThrough(_END), START)
        return Chain(preamble, Either(*calls))
