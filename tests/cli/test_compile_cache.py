import os
import subprocess
import sys

import jax
import pytest

from specjax.cli import compile_cache

DAMAGE_AND_RUN = """
import pathlib, sys, warnings, zlib, jax
from specjax.cli.compile_cache import keep_compiled_programs

warnings.simplefilter("error")
keep_compiled_programs()
misses = []
jax.monitoring.register_event_listener(lambda event, **_: misses.append(event.endswith("/cache_misses")))

def run():
    jax.clear_caches()
    misses.clear()
    assert int(jax.jit(abs)(-2)) == 2
    return "miss" if any(misses) else "hit"

run()
[entry] = pathlib.Path(sys.argv[1]).glob("jit_abs-*-cache")
good = entry.read_bytes()
for bad in (b"", good[:-9], good[:99] + bytes(99) + good[198:], zlib.compress(bytes(4) + b"no program")):
    entry.write_bytes(bad)
    print(run(), run())
"""


def test_a_damaged_program_is_compiled_once_more_and_kept(tmp_path):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", DAMAGE_AND_RUN, tmp_path], env=env, capture_output=True, text=True)
    assert done.stdout == "miss hit\n" * 4, done.stderr


@pytest.mark.parametrize(("folder", "cause"), [("file/programs", "Not a directory"), ("programs", "nearly full")])
def test_programs_are_not_kept_where_they_cannot_be_written_whole(tmp_path, monkeypatch, capsys, folder, cause):
    (tmp_path / "file").touch()
    monkeypatch.setattr(compile_cache, "_ROOM_FOR_PROGRAMS", 2**70)
    monkeypatch.setattr(compile_cache, "programs_folder", lambda: str(tmp_path / folder))
    monkeypatch.setattr(jax.config, "update", (settings := {}).__setitem__)
    compile_cache.keep_compiled_programs()
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and settings["jax_compilation_cache_dir"] is None
