"""A `specjax` command in a process of its own, with the time at which it says each thing."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from specjax.atomic import write_atomically
from specjax.errors import GenerationError

_SECONDS_TO_STOP = 30


class Command:
    """Times are in seconds since its start. Leaving its `with` block ends it, and writes the `log`."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path | None = None) -> None:
        self._log = log
        self.lines: list[tuple[float, str]] = []  # of stderr
        self._changed = threading.Condition()
        self._is_silent = False  # for good
        self._began = time.perf_counter()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "specjax", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.terminate()
            try:
                self._process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                self._process.kill()
            self._reader.join()
        if self._log:
            write_atomically(self._log, "".join(f"{seconds:7.2f}  {line}\n" for seconds, line in self.lines).encode())

    def now(self) -> float:
        return time.perf_counter() - self._began

    def first_output(self) -> float:
        """When stdout got its first byte. It waits for the command to end well."""
        assert self._process.stdout
        has_output = os.read(self._process.stdout.fileno(), 1)
        seconds = self.now()
        self._process.stdout.read()
        if self._process.wait() or not has_output:
            raise self._failure()
        self._reader.join()
        return seconds

    def wait_for(self, *starts: str) -> tuple[float, str]:
        """The last line so far that starts like one of these, once there is one."""
        with self._changed:
            while True:
                if found := [line for line in self.lines if line[1].startswith(starts)]:
                    return found[-1]
                if self._is_silent:
                    break
                self._changed.wait()
        raise self._failure()

    def _failure(self) -> GenerationError:
        self._reader.join()
        last = self.lines[-1][1] if self.lines else "it said nothing"
        return GenerationError(f"The command ended with the status {self._process.wait()}: {last}")

    def _read(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            with self._changed:
                self.lines.append((self.now(), line.decode(errors="replace").strip()))
                self._changed.notify_all()
        with self._changed:
            self._is_silent = True
            self._changed.notify_all()
