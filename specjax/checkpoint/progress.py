"""A progress bar over tensors, on stderr."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn


@contextlib.contextmanager
def byte_progress(label: str, total: int, *, show: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes done."""
    if not show:
        yield lambda done: None
        return
    with Progress(label, BarColumn(), DownloadColumn(), TimeRemainingColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)
