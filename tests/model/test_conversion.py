import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest

from specjax.checkpoint.folder import open_checkpoint, stored_dtype
from specjax.checkpoint.formats import converted
from specjax.errors import CheckpointError
from specjax.model.loading.conversion import convert
from specjax.model.loading.kinds import load_model


@pytest.fixture
def plain(golden):
    return golden / "llama" / "plain"


@pytest.fixture
def earlier(golden, tmp_path):
    """An earlier conversion. Git keeps no times, so the manifest is made the newest file again."""
    folder = shutil.copytree(golden / "converted-v1", tmp_path / "earlier")
    os.utime(folder / "specjax.json")
    return folder


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


@pytest.mark.parametrize("case", ["sharded-biases", "bin-tied"])
def test_every_tensor_and_setting_survives(copy_of, tmp_path, monkeypatch, case):
    monkeypatch.setattr(converted, "_PART_BYTES", 6000)
    source = copy_of(case)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).write_text(name)
        (source / name).symlink_to(tmp_path / name)
    out = convert(source, tmp_path / "new folder" / "é")

    before, after = open_checkpoint(source), open_checkpoint(out)
    assert (after.config, after.generation_config) == (before.config, before.generation_config)
    assert after.tensors.keys() == before.tensors.keys()
    for name, tensor in before.tensors.items():
        np.testing.assert_array_equal(after.tensors[name].read(), tensor.read(), strict=True)
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (out / name).read_text() == name
        assert not (out / name).is_symlink()
    assert len(list(out.glob("weights-*"))) > 1
    assert list(out.parent.iterdir()) == [out]


def test_orbax_itself_can_restore_a_part(plain, tmp_path):
    restored = ocp.PyTreeCheckpointer().restore(convert(plain, tmp_path) / "weights-00000")
    np.testing.assert_array_equal(restored["lm_head.weight"], open_checkpoint(plain).tensors["lm_head.weight"].read())


def test_an_empty_folder_is_filled(plain, tmp_path):
    assert stored_dtype(open_checkpoint(convert(plain, tmp_path, "float16"))) == np.float16


def test_an_untouched_conversion_is_replaced(plain, earlier):
    assert not load_model(convert(plain, earlier)).config.tie_embeddings


def edit_in_place(folder):
    path, later = folder / "config.json", (folder / "specjax.json").stat().st_mtime + 1
    path.write_text(path.read_text().replace('"eos_token_id": 2', '"eos_token_id": 3'))
    os.utime(path, (later, later))


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "weights-00000" / "notes.txt").write_text("mine"),
        lambda folder: (folder / "specjax.json").unlink(),
        lambda folder: (folder / "specjax.json").write_text("{}"),
        edit_in_place,
    ],
)
def test_a_folder_with_anything_else_in_it_is_left_alone(plain, earlier, change):
    change(earlier)
    before = contents(earlier.parent)
    with pytest.raises(CheckpointError, match="not as specjax wrote it"):
        convert(plain, earlier)
    assert contents(earlier.parent) == before


def test_a_file_and_the_source_are_left_alone(plain, earlier):
    before = contents(earlier.parent)
    file = earlier / "config.json"
    for source, out, cause in [
        (plain, file, "exists"),
        (plain, file / "x", "cannot write"),
        (earlier, earlier, "itself"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            convert(source, out)
    assert contents(earlier.parent) == before


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space"), CheckpointError)]
)
def test_a_failure_midway_changes_nothing(plain, earlier, monkeypatch, failure, raised):
    write_part = converted.write_part

    def write_then_fail(part, tensors):
        write_part(part, tensors)
        raise failure

    monkeypatch.setattr(converted, "write_part", write_then_fail)
    before = contents(earlier.parent)
    with pytest.raises(raised):
        convert(plain, earlier)
    assert contents(earlier.parent) == before


def test_ctrl_c_lets_orbax_finish_before_the_clean_up(plain, tmp_path, monkeypatch):
    save, finished = ocp.Checkpointer.save, []

    def interrupted_save(*args, **kwargs):
        time.sleep(0.1)  # until the main thread is waiting
        os.kill(os.getpid(), signal.SIGUSR1)
        finished.append(save(*args, **kwargs))

    monkeypatch.setattr(ocp.Checkpointer, "save", interrupted_save)
    # Not SIGINT itself, which a test runner in the background ignores.
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        convert(plain, tmp_path / "out")
    signal.signal(signal.SIGUSR1, previous)
    assert finished
    assert not contents(tmp_path)


def test_a_source_that_would_not_load_is_not_converted(copy_of, tmp_path):
    with pytest.raises(CheckpointError, match="lacks"):
        convert(copy_of("plain", {"model.norm.weight": None}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"format_version": 4}, "version 4.*upgrade specjax"),
        ({"parts": ["../earlier/weights-00000"]}, "not a file in its own folder"),
        ({"parts": ["weights-00001"]}, "weights-00001 is missing"),
        ({"parts": None}, "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(earlier, settings, cause):
    path = earlier / "specjax.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(earlier)


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), os.unlink])
def test_lost_data_is_never_read_as_zeros(earlier, damage):
    damage(max(earlier.glob("*/*/d/*"), key=lambda path: path.stat().st_size))
    with pytest.raises(CheckpointError, match="weights-00000 is truncated or damaged"):
        load_model(earlier)


KILLED_WHILE_CONVERTING = """
import os, signal, sys
from specjax.checkpoint.formats import converted
from specjax.model.loading.conversion import convert

converted.write_part = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
convert(*sys.argv[1:])
"""


def test_the_next_conversion_removes_what_a_killed_one_left(plain, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_CONVERTING, plain, tmp_path / "first"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".specjax-partial-*/new/config.json"))
    out = convert(plain, tmp_path / "second")
    assert list(tmp_path.iterdir()) == [out]
