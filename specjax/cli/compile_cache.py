"""Where commands keep compiled programs between runs, and how a damaged one is replaced."""

import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from specjax.terminal import say

_ROOM_FOR_PROGRAMS = 2**28


def programs_folder() -> str:
    """Where JAX's persistent compilation cache is kept."""
    import jax

    from specjax.kernels.cache_files import user_cache_folder

    return jax.config.jax_compilation_cache_dir or str(user_cache_folder() / "jax")


def keep_compiled_programs() -> bool:
    """Turn on the cache, if it can be written. Returns whether it is on, and on a local disk."""
    import jax

    from specjax.kernels.cache_files import local_cache_folder

    folder = programs_folder()
    if objection := objection_to_folder(folder):
        say(f"Compiled programs will not be kept in {folder}: {objection}")
    jax.config.update("jax_compilation_cache_dir", None if objection else folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _replace_damaged_entries()
    return local_cache_folder() is not None


def objection_to_folder(folder: str) -> str | None:
    if "://" in folder:  # a bucket, which JAX reaches by itself
        return None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    return "its disk is nearly full" if shutil.disk_usage(folder).free < _ROOM_FOR_PROGRAMS else None


@functools.cache
def _replace_damaged_entries() -> None:
    """JAX writes an entry in place and never writes over one, so a kill can leave one that fails on every later run.

    It has no public way to name or to drop an entry. pyproject.toml allows only the versions that this is tested on.
    """
    import jax
    from jax._src import compilation_cache, path

    read = compilation_cache.get_executable_and_time

    def read_or_drop(key: str, *arguments: Any, **named: Any) -> Any:
        try:
            return read(key, *arguments, **named)
        except Exception:
            path.Path(jax.config.jax_compilation_cache_dir, f"{key}-cache").unlink(missing_ok=True)
            return None, None  # a miss, so the program is compiled and kept again

    compilation_cache.get_executable_and_time = read_or_drop  # type: ignore[assignment]
