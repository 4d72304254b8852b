"""How a command ends when something goes wrong: with one line on stderr, and a status that is not 0."""

import contextlib
import errno
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from specjax.errors import SpecjaxError, brief, out_of_memory
from specjax.terminal import printable

_ENDINGS = {signal.SIGINT: "Interrupted", signal.SIGTERM: "Terminated", signal.SIGHUP: "Hung up"}
_SIGNALLED = 128  # a shell reports a signal as this and its number
_CLEAN_UP_SECONDS = 1
_LONGEST_LINE = 1000
_SHOW_CURSOR = "\x1b[?25h"


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. They unwind as Ctrl-C does, so that finished work is written and partial files are removed."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """What is not the user's or the machine's doing is a bug, and keeps its traceback."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    try:
        with _handling(fatal, _terminate):  # not one that is ignored, as under nohup
            yield
            sys.stdout.flush()
    except Terminated as error:
        _leave_for(error.number)
    except KeyboardInterrupt:
        _leave_for(signal.SIGINT)
    except BrokenPipeError:
        _leave_now("The pipe was closed before all of the output was written", _SIGNALLED + signal.SIGPIPE)
    except Exception as error:
        if (cause := _cause(error)) is None:
            raise
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and print more
            _leave_now(f"Cannot write the output: {cause}", 1)
        sys.exit(f"error: {printable(cause)}")


@contextlib.contextmanager
def interruptible(last_step: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Give signals a deadline, for work that survives being killed and that waits for XLA itself.

    If the deadline passes, `last_step` runs on another thread before the process ends.
    """
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    ended = threading.Event()

    def watch() -> None:
        # Python writes each signal's number here at once, even while the main thread is in native code.
        with os.fdopen(signals, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] in _ENDINGS and not ended.wait(_CLEAN_UP_SECONDS):
                    try:
                        last_step()
                    finally:
                        _leave_for(number[0])

    before = signal.set_wakeup_fd(wakeup)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(before)
        os.close(wakeup)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hold a signal until the block ends, so that it cuts no line of output in two."""
    handlers: dict[Any, Any] = {each: signal.getsignal(each) for each in _ENDINGS if callable(signal.getsignal(each))}
    held: dict[int, float] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        # A wrapper such as `timeout` sends two at once. A later one means that the output is stuck.
        if time.monotonic() - held.setdefault(number, time.monotonic()) > _CLEAN_UP_SECONDS:
            handlers[number](number, frame)

    with _handling(list(handlers), hold):
        yield
    for number in held:
        signal.raise_signal(number)


@contextlib.contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated(number)


def one_line(error: SpecjaxError) -> str:
    return " ".join(str(error).splitlines())[:_LONGEST_LINE]


def _cause(error: Exception) -> str | None:
    if isinstance(error, SpecjaxError):
        return one_line(error)
    if isinstance(error, ImportError) and not (error.name or "").startswith("specjax"):
        return f"A library cannot be imported ({brief(error)}); run `specjax doctor`"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if os.strerror(errno.ENOSPC) in str(error):  # TensorStore's ValueError, which also says RESOURCE_EXHAUSTED
        return f"The disk is full ({brief(error)})"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if frame.name == "backends" and frame.filename.endswith("xla_bridge.py"):  # JAX has no type of error for this
        return f"JAX cannot start ({brief(error)}); run `specjax doctor`"
    return out_of_memory(error)


def _leave_for(number: int) -> NoReturn:
    _leave_now(_ENDINGS[signal.Signals(number)], _SIGNALLED + number)


def _leave_now(cause: str, status: int) -> NoReturn:
    """A normal exit would wait for the threads that are inside XLA's compiler."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        # A progress bar on another thread may have hidden the cursor, and taken the place of `sys.stderr`.
        start = f"{_SHOW_CURSOR}\n" if os.isatty(2) else ""
        os.write(2, f"{start}error: {printable(cause)}\n".encode(errors="replace"))
    os._exit(status)
