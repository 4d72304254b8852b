"""Compiling the kernels for this processor and this jaxlib. That takes some seconds, once for each machine."""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import jax
import jaxlib

from specjax.atomic import scratch_folder
from specjax.errors import ConfigError

SOURCES = Path(__file__).with_name("src")
# Without `-ffp-contract=off`, a product and a sum might be joined in one size of tile and not in another.
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-pthread")

_THIS_PROCESSOR = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_log = logging.getLogger("specjax")


def built_library(folder: Path) -> Path:
    """Machines may share the folder: a file's name covers the source, jaxlib, the compiler and the processor."""
    command = [*_compiler(), *FLAGS, _THIS_PROCESSOR]
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    texts = [jaxlib.__version__, *command, *sorted(macros.splitlines())]
    texts += [path.read_text() for path in sorted(SOURCES.iterdir())]
    library = folder / f"{hashlib.sha256(repr(texts).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        _log.info("Compiling the CPU kernels into %s. This is needed only once.", folder)
        with scratch_folder(folder) as scratch:
            linking = ["-shared", "-fPIC", "-fvisibility=hidden", "-o", str(scratch / library.name)]
            _run([*command, "-isystem", jax.ffi.include_dir(), str(SOURCES / "handlers.cc"), *linking])
            (scratch / library.name).replace(library)
    return library


def _compiler() -> list[str]:
    if command := os.environ.get("CXX"):
        return shlex.split(command)
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), None)
    if found is None:
        raise ConfigError("it needs a C++ compiler; install g++ or clang, or name one in CXX")
    return [found]


def _run(command: Sequence[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise ConfigError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}")
    return done.stdout
