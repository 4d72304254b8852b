"""What the target has computed, kept for later epochs and other runs. A damaged entry is computed again."""

import dataclasses
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from specjax.train import version_1
from specjax.train.data.examples import Example, Prompt
from specjax.train.display import Display
from specjax.train.stored import DamagedError, read_arrays, write_arrays


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path
    display: Display
    earlier: Path | None = None  # the same target's folder in version 1, to which nothing is added

    def answers(self, name: str, first: int) -> list[Example] | None:
        """The batch that starts at the example `first`."""
        entry = _answers_entry(name, first)
        return self._read(self._path(entry), _read_answers) or self._read(
            self._earlier_path(entry, ".json"), version_1.read_answers
        )

    def keep_answers(self, name: str, first: int, prompts: Sequence[Prompt], answers: Sequence[Prompt]) -> None:
        parts = [np.array(part, np.int32) for pair in zip(prompts, answers, strict=True) for part in pair]
        lengths = np.reshape([len(part) for part in parts], (-1, 2))
        write_arrays(self._path(_answers_entry(name, first)), {"tokens": np.concatenate(parts), "lengths": lengths})

    def has_states(self, name: str, tap: int) -> bool:
        entry = _states_entry(name, tap)
        return any(
            path is not None and path.exists() for path in (self._path(entry), self._earlier_path(entry, ".npy"))
        )

    def states(self, name: str, tap: int, shape: tuple[int, ...], dtype: np.dtype) -> Float[np.ndarray, "B T H"] | None:
        entry = _states_entry(name, tap)
        kept = self._read(self._path(entry), lambda path: read_arrays(path, "states")[0]["states"].view(dtype))
        if kept is not None:
            return kept
        return self._read(self._earlier_path(entry, ".npy"), lambda path: version_1.read_states(path, shape, dtype))

    def keep_states(self, name: str, tap: int, states: Float[np.ndarray, "B T H"]) -> None:
        write_arrays(self._path(_states_entry(name, tap)), {"states": states.view(np.uint8)})  # .npy has no bfloat16

    def free_bytes(self) -> int:
        self.folder.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self.folder).free

    def _path(self, entry: str) -> Path:
        return self.folder / f"{entry}.npz"

    def _earlier_path(self, entry: str, suffix: str) -> Path | None:
        return None if self.earlier is None else self.earlier / f"{entry}{suffix}"

    def _read[T](self, path: Path | None, read: Callable[[Path], T]) -> T | None:
        if path is None or not path.exists():
            return None
        try:
            return read(path)
        except DamagedError as error:
            self.display.say(f"{error}, so it is computed again")
            path.unlink(missing_ok=True)
            return None


def _answers_entry(name: str, first: int) -> str:
    return f"answers-{name}/{first:08}"


def _states_entry(name: str, tap: int) -> str:
    return f"states/{name}.{tap}"


def _read_answers(path: Path) -> list[Example]:
    """`tokens` has each prompt and then its answer, and `lengths` a row for each such pair."""
    arrays, _ = read_arrays(path, "tokens", "lengths")
    parts = np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])
    return [Example.answered(a.tolist(), b.tolist()) for a, b in zip(parts[::2], parts[1::2], strict=True)]
