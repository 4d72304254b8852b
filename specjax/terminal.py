"""Showing text that others wrote: a model's output, a file's fields, a client's request.

A terminal obeys the control characters in what it is sent, which can retitle it, rewrite what is on the screen or fill
the clipboard. So they are spelled out instead.
"""

import logging
import re
import sys
from typing import Any

# All of C0, DEL and C1, but for tabs and line ends. A carriage return alone would write over its line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def printable(text: str) -> str:
    """The text with its control characters spelled out. A line of JSON stays JSON, of the same value."""
    return _CONTROLS.sub(_spelled, text)


def for_stdout(text: str) -> str:
    """A result is exact in a pipe or a file, and printable on a terminal."""
    return printable(text) if sys.stdout.isatty() else text


def show(text: str, end: str = "\n") -> None:
    """Write a result to stdout, now."""
    print(for_stdout(text) + end, end="", flush=True)


def say(message: str) -> None:
    """Write a line to stderr. It is printable wherever it goes, as a log is read on a terminal later."""
    print(printable(message), file=sys.stderr, flush=True)


class PrintableRecord(logging.LogRecord):
    """For `logging.setLogRecordFactory`, which also reaches the libraries that have handlers of their own."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if self.exc_info:
            self.exc_text = printable(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return printable(super().getMessage())


def _spelled(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x20 else f"\\u{code:04x}"  # JSON leaves only the second kind raw
