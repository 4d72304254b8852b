"""Writing a file or a folder whole or not at all."""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PREFIX = ".specjax-partial-"
_LOCK = "lock"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block succeeds. A kill or a full disk leaves the old one."""
    _remove_abandoned_once(path.parent)
    with scratch_folder(path.parent) as scratch:
        partial = scratch / "new"
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`. It is locked, and the lock ends with the process, however that ends."""
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
            path = Path(name, _LOCK)
            # Until the lock is held, another process may take the folder for abandoned.
            try:
                lock = path.open("ab")
            except FileNotFoundError:
                continue
            with lock:
                with contextlib.suppress(OSError):  # on a disk without locks, `remove_abandoned` gets none either
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if path.exists():
                    yield Path(name)
                    return


def remove_abandoned(parent: Path) -> None:
    """Remove the scratch folders that this user's killed processes left in `parent`."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is in use, or has just gone
            if folder.is_symlink() or folder.stat().st_uid != os.getuid():
                continue
            with (folder / _LOCK).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


# A cache holds thousands of files, which are not to be listed again for each new one.
_remove_abandoned_once = functools.lru_cache(maxsize=256)(remove_abandoned)
