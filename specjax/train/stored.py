"""The files that a run keeps: named arrays, with a format version and a checksum for each."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from specjax.atomic import replacing
from specjax.errors import TrainingError, brief

VERSION = 2  # of the run's record, its checkpoint, its cache and its report. `version_1.py` reads the one before

_FACTS = "facts"


class DamagedError(TrainingError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({brief(cause)})")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], **facts: Any) -> None:
    """As NumPy's .npz, a zip file, which holds a CRC-32 of each array."""
    members: dict[str, Any] = {**arrays, _FACTS: np.bytes_(json.dumps({"version": VERSION, **facts}).encode())}
    with replacing(path) as file:
        np.savez(file, **members)


def read_arrays(path: Path, *names: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    with path.open("rb") as file:
        facts = json.loads(_read(path, file, [_FACTS])[_FACTS].item())
        check_version(facts.pop("version"), path)
        return _read(path, file, list(names)), facts


def check_version(version: int, path: Path) -> None:
    if version > VERSION:
        raise TrainingError(f"{path} has format version {version}, and this specjax reads {VERSION}; upgrade it")


def _read(path: Path, file: io.BufferedReader, names: list[str]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(file) as archive:
            # Only a member that is read to its end is checked, and `np.load` alone stops where its header says.
            return {name: np.load(io.BytesIO(archive.read(f"{name}.npy"))) for name in names}
    except MemoryError:
        raise
    except Exception as error:  # on damaged bytes, zipfile raises nearly every type
        raise DamagedError(path, error) from error
