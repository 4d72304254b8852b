"""A run's folder: what it was asked for, how far it got, and its last checkpoint."""

import contextlib
import fcntl
import json
import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from specjax.atomic import write_atomically
from specjax.errors import TrainingError, brief
from specjax.model.checkpoint import files
from specjax.paths import expand

_WORK, _NOTES = "training", "run.json"


class Run:
    def __init__(self, out: Path, minutes: float | None) -> None:
        self.out, self.work = out, out / _WORK
        path = self.work / _NOTES
        self.notes: dict[str, Any] = files.read_json(path) if path.exists() else {}
        self.budget = 60 * minutes if minutes else math.inf
        self._began = time.monotonic() - self.notes.get("seconds", 0)

    @property
    def seconds(self) -> float:
        """The time spent, with that of earlier attempts."""
        return time.monotonic() - self._began

    def note(self, **facts: Any) -> None:
        self.notes |= facts | {"seconds": self.seconds}
        write_atomically(self.work / _NOTES, json.dumps(self.notes).encode())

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

    def save(self, step: int, state: Any, facts: dict[str, Any]) -> None:
        """Orbax renames a checkpoint into place once it is whole, and only then deletes the one before."""
        self.note(has_weights=True)
        arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(state)]
        with self._checkpoints() as manager:
            if manager.latest_step() != step:
                parts = {"state": ocp.args.StandardSave(arrays), "facts": ocp.args.JsonSave(facts)}
                manager.save(step, args=ocp.args.Composite(**parts))

    def restore[T](self, like: T) -> tuple[int, T, dict[str, Any]] | None:
        leaves, structure = jax.tree.flatten(like)
        with self._checkpoints() as manager:
            if (step := manager.latest_step()) is None:
                return None
            empty = [np.empty(leaf.shape, leaf.dtype) for leaf in leaves]
            parts = {"state": ocp.args.StandardRestore(empty), "facts": ocp.args.JsonRestore()}
            try:
                saved = manager.restore(step, args=ocp.args.Composite(**parts))
            except Exception as error:  # Orbax and TensorStore raise many types for damaged files
                raise TrainingError(
                    f"The checkpoint in {manager.directory} is damaged ({brief(error)}); delete it to start again"
                ) from error
        placed = [jax.device_put(array, leaf.sharding) for array, leaf in zip(saved["state"], leaves, strict=True)]
        return step, jax.tree.unflatten(structure, placed), saved["facts"]

    def start_over(self) -> None:
        """Let the next attempt have any settings and all of its time. The cache and the drafter's files stay."""
        self.notes = {}
        self._began = time.monotonic()
        self.note()

    def drop_checkpoints(self) -> None:
        shutil.rmtree(self.work / "checkpoints", ignore_errors=True)

    def _checkpoints(self) -> contextlib.closing[ocp.CheckpointManager]:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        return contextlib.closing(ocp.CheckpointManager(self.work / "checkpoints", options=options))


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
