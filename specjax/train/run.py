"""A run's folder: what it was asked for, how far it got, and its last checkpoint."""

import contextlib
import fcntl
import json
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.atomic import write_atomically
from specjax.checksums import checksum
from specjax.errors import TrainingError, brief
from specjax.paths import expand
from specjax.train import version_1
from specjax.train.stored import VERSION, DamagedError, check_version, read_arrays, write_arrays

_WORK, _NOTES = "training", "run.json"
_CHECKPOINT, _VERSION_1_CHECKPOINTS = "checkpoint.npz", "checkpoints"


class Run:
    def __init__(self, out: Path, minutes: float | None) -> None:
        self.out, self.work = out, out / _WORK
        path = self.work / _NOTES
        self.notes: dict[str, Any] = _read_notes(path) if path.exists() else {}
        self.budget = 60 * minutes if minutes else math.inf
        self._began = time.monotonic() - self.notes.get("seconds", 0)

    @property
    def seconds(self) -> float:
        """The time spent, with that of earlier attempts."""
        return time.monotonic() - self._began

    def note(self, **facts: Any) -> None:
        self.notes |= facts | {"seconds": self.seconds}
        record = {"version": VERSION, **self.notes}
        write_atomically(self.work / _NOTES, json.dumps(record | {"checksum": _checksum_of(record)}).encode())

    def insist(self, **facts: Any) -> None:
        """Note facts that must not change once there are weights that depend on them."""
        facts = json.loads(json.dumps(facts))
        for name, value in facts.items():
            if self.notes.get("has_weights") and (old := self.notes.get(name, value)) != value:
                raise TrainingError(
                    f"{self.out} holds a run whose {name} was {old}, and is now {value}. "
                    "Repeat its command to resume it, or choose another --out."
                )
        self.note(**facts)

    def save(self, arrays: Mapping[str, jax.Array], **facts: Any) -> None:
        if not self.notes.get("has_weights"):
            self.drop_checkpoints()  # any that outlived its record
        self.note(has_weights=True)
        write_arrays(self.work / _CHECKPOINT, jax.device_get(arrays), **facts)
        shutil.rmtree(self.work / _VERSION_1_CHECKPOINTS, ignore_errors=True)

    def restore(self, like: Mapping[str, jax.Array]) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        """What `save` was last given."""
        if not self.notes.get("has_weights"):  # without its record, nothing says what a checkpoint was trained on
            return None
        try:
            if (self.work / _CHECKPOINT).exists():
                return read_arrays(self.work / _CHECKPOINT, *like)
            if (self.work / _VERSION_1_CHECKPOINTS).exists():
                return version_1.read_checkpoint(self.work / _VERSION_1_CHECKPOINTS, like)
        except DamagedError as error:
            raise TrainingError(f"{error}; delete it to train from the first step, on the same answers") from error
        return None

    def start_over(self) -> None:
        """Let the next attempt have any settings and all of its time. The cache and the drafter's files stay."""
        self.notes = {}
        self._began = time.monotonic()
        self.note()

    def drop_checkpoints(self) -> None:
        (self.work / _CHECKPOINT).unlink(missing_ok=True)
        shutil.rmtree(self.work / _VERSION_1_CHECKPOINTS, ignore_errors=True)


def _read_notes(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        record = json.loads(data)
        if record.keys() & {"version", "checksum"}:  # version 1 had neither
            check_version(record["version"], path)
            if record.pop("checksum") != _checksum_of(record):
                raise ValueError("its checksum differs")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TrainingError(
            f"{DamagedError(path, error)}; delete it to train from the first step, on the same answers"
        ) from error
    return {name: value for name, value in record.items() if name != "version"}


def _checksum_of(record: dict[str, Any]) -> str:
    return checksum(json.dumps(record).encode())


@contextlib.contextmanager
def open_run(out: Path, minutes: float | None) -> Iterator[Run]:
    """Hold the folder against other runs, and report a failure to write as one line."""
    out = expand(out).absolute()
    try:
        if out.exists() and not (out / _WORK / "lock").exists() and any(out.iterdir()):
            raise TrainingError(f"{out} holds other files; choose a new or empty folder for --out")
        is_new = not out.exists()
        (out / _WORK).mkdir(parents=True, exist_ok=True)
        with (out / _WORK / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TrainingError(f"Another run is using {out}") from None
            try:
                yield Run(out, minutes)
            finally:
                if [path.name for path in (out / _WORK).iterdir()] == ["lock"]:  # it was refused before it began
                    shutil.rmtree(out / _WORK)
                    if is_new and not any(out.iterdir()):
                        out.rmdir()
    except OSError as error:
        raise TrainingError(f"Cannot use {error.filename or out}: {error.strerror or brief(error)}") from error
