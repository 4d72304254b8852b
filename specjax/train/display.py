"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from specjax.terminal import printable

_SECONDS_BETWEEN_LINES = 30


class Display:
    def __init__(self, show: bool) -> None:
        self._console = Console(stderr=True, quiet=not show, highlight=False, markup=False, emoji=False)

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    @contextlib.contextmanager
    def bar(self, label: str, done: float = 0.0) -> Iterator[Callable[[float, str], None]]:
        """Yields a function to call with the share that is done and a few words."""
        columns = (label, BarColumn(16), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}")
        live = self._console.is_terminal
        bar = Progress(*columns, console=self._console, speed_estimate_period=300)
        task, said_at = bar.add_task("", total=1.0, completed=done), -math.inf  # type: ignore[arg-type]

        def show(share: float, words: str) -> None:
            nonlocal said_at
            bar.update(task, completed=share, description=words)
            if not live and (share >= 1 or time.monotonic() - said_at > _SECONDS_BETWEEN_LINES):
                left, said_at = bar.tasks[0].time_remaining, time.monotonic()
                self.say(f"{label} {share:.0%}: {words}" + (f", {left / 60:.1f} min left" if left else ""))

        with bar if live else contextlib.nullcontext():
            yield show
