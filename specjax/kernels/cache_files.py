"""Files of our own in JAX's compile cache. One that cannot be read or written only makes a start slower."""

import contextlib
import hashlib
import os
from pathlib import Path

import jax

from specjax.atomic import write_atomically

_DIGEST_BYTES = 32


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "specjax"


def local_cache_folder() -> Path | None:
    """None if the cache is off, or in a bucket."""
    folder = jax.config.jax_compilation_cache_dir
    return Path(folder) if folder and "://" not in folder and jax.config.jax_enable_compilation_cache else None


def read_entry(path: Path) -> bytes | None:
    """None for a file that is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[_DIGEST_BYTES:]
    return data if stored[:_DIGEST_BYTES] == hashlib.sha256(data).digest() else None


def write_entry(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(data).digest() + data)
