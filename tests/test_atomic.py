import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from specjax.atomic import remove_abandoned, replacing, scratch_folder, write_atomically
from specjax.checksums import checksum, file_checksum, is_intact, write_checked

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from specjax.atomic import replacing

with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half")
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_writer_removes_what_a_killed_one_left(tmp_path, number):
    path = tmp_path / "results"
    path.write_bytes(b"old")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, path, str(int(number))], check=False)
    assert killed.returncode == -number
    assert len(list(tmp_path.iterdir())) == 2

    write_atomically(tmp_path / "other", b"new")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"results": b"old", "other": b"new"}


def test_a_write_under_way_is_left_alone(tmp_path):
    with replacing(tmp_path / "results") as file:
        file.write(b"whole")
        remove_abandoned(tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"whole"]


def test_a_link_is_not_followed_to_remove_anything(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / ".specjax-partial-link").symlink_to(tmp_path / "mine")
    remove_abandoned(tmp_path)
    assert list((tmp_path / "mine").iterdir()) == []


def test_a_folder_taken_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    flock = fcntl.flock

    def sweep_first(file, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        remove_abandoned(tmp_path)
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", sweep_first)
    with scratch_folder(tmp_path) as folder:
        assert list(tmp_path.iterdir()) == [folder]


def test_a_disk_without_locks_can_be_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    test_a_write_under_way_is_left_alone(tmp_path)


def test_the_checksum_is_the_standard_crc32(tmp_path):
    assert checksum(b"1234", b"56789") == "cbf43926"
    data = bytes(range(256)) * 10_000
    (tmp_path / "long").write_bytes(data)
    assert file_checksum(tmp_path / "long") == checksum(data)


def test_a_checked_file_shows_damage_and_an_unchecked_one_passes(tmp_path):
    write_checked(tmp_path / "checked", b"states")
    assert is_intact(tmp_path / "checked")
    for name in ("checked", "released"):
        (tmp_path / name).write_bytes(b"st\0\0es")
    assert not is_intact(tmp_path / "checked")
    assert is_intact(tmp_path / "released")
