"""What a run keeps is found again whatever the classes are called, and is never used once it is damaged."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax.checkpoint.fingerprint import fingerprint
from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import TrainingError
from specjax.train import stored, version_1
from specjax.train.data.cache import Cache
from specjax.train.display import Display
from specjax.train.run import Run
from tests.stored_formats import GOLDEN, TRAINING

ARRAYS = {"weights/a+b": np.arange(5000, dtype=np.float32).reshape(50, 100), "matrix/count": np.array(3, np.int32)}


def zero_the_middle(path):
    data = bytearray(path.read_bytes())
    third = len(data) // 3
    data[third : 2 * third] = bytes(third)
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def test_a_changed_byte_anywhere_is_refused_or_changes_nothing(tmp_path):
    small = {"a": np.arange(6, dtype=np.int32).reshape(2, 3)}
    stored.write_arrays(tmp_path / "a.npz", small, step=2)
    data = (tmp_path / "a.npz").read_bytes()
    rng = random.Random(0)
    refused = 0
    for at in range(len(data)):
        (tmp_path / "a.npz").write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        try:
            np.testing.assert_equal(stored.read_arrays(tmp_path / "a.npz", "a"), (small, {"step": 2}))
        except stored.DamagedError:
            refused += 1
    assert refused > len(data) / 2


@pytest.mark.parametrize("damage", [zero_the_middle, cut_short])
@pytest.mark.parametrize("name", ["checkpoint.npz", "run.json"])
def test_a_damaged_checkpoint_or_record_is_named_and_deleting_it_starts_again(tmp_path, name, damage):
    Run(tmp_path, None).save(ARRAYS, step=2)
    np.testing.assert_equal(Run(tmp_path, None).restore(ARRAYS), (ARRAYS, {"step": 2}))
    damage(tmp_path / "training" / name)
    with pytest.raises(TrainingError, match=f"{name} is damaged .* delete it"):
        Run(tmp_path, None).restore(ARRAYS)
    (tmp_path / "training" / name).unlink()
    assert Run(tmp_path, None).restore(ARRAYS) is None


def test_a_record_with_one_digit_changed_is_refused(tmp_path):
    Run(tmp_path, None).note(written=256)
    path = tmp_path / "training/run.json"
    path.write_text(path.read_text().replace('"written": 256', '"written": 257'))
    with pytest.raises(TrainingError, match="its checksum differs"):
        Run(tmp_path, None)


def test_a_later_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    cache = Cache(tmp_path / "cache", Display(False))
    with monkeypatch.context() as patch:
        patch.setattr(stored, "VERSION", 3)
        cache.keep_answers("a", 0, [[1]], [[2]])
    (tmp_path / "training").mkdir()
    (tmp_path / "training/run.json").write_text(json.dumps({"version": 3}))
    for read in (lambda: cache.answers("a", 0), lambda: Run(tmp_path, None)) * 2:
        with pytest.raises(TrainingError, match=r"format version 3.*upgrade"):
            read()


@pytest.mark.parametrize("damage", [zero_the_middle, cut_short])
def test_a_damaged_entry_of_the_cache_is_a_miss_that_says_so(tmp_path, capsys, damage):
    earlier = shutil.copytree(next((TRAINING / "cache").iterdir()), tmp_path / "earlier")
    cache = Cache(tmp_path / "cache", Display(True), earlier)
    cache.keep_answers("new", 0, [[1, 2]] * 99, [[3]] * 99)
    cache.keep_states("new", 0, np.ones((4, 32, 16), np.float32))
    reads = [
        lambda: cache.answers("new", 0),
        lambda: cache.answers("21a4da8f79e66a9e", 0),
        lambda: cache.states("new", 0, (4, 32, 16), np.dtype(np.float32)),
        lambda: cache.states("e1c8f7843b401ad5", 1, (4, 32, 16), np.dtype(np.float32)),
    ]
    assert [len(read()) for read in reads] == [99, 5, 4, 4]
    for path in tmp_path.rglob("*.*"):
        damage(path)
    assert [read() for read in reads] == [None] * 4
    assert capsys.readouterr().err.count("so it is computed again") == 4


@pytest.mark.parametrize(
    ("folder", "name"),
    [  # as the release that wrote version 1 computed them, from its loaded model
        ("converted-v1", "46e8c5efa49e0553"),
        ("converted-v2", "95a48c3df126b505"),
        ("llama/bin-tied", "6c75bc1df3d37d59"),
        ("llama/qwen2-window", "b36300c972dc4810"),
        ("llama/qwen3-yarn", "5634028ee884dd7c"),
        ("llama/sharded-biases", "de349bafc568c76d"),
        ("quantized/fp8-channel", "4fec25ea9f1c9035"),
    ],
)
def test_a_target_has_the_name_in_version_1_that_it_had(folder, name):
    assert version_1.fingerprint(open_checkpoint(GOLDEN / folder), "bfloat16") == name


def test_a_fingerprint_tells_a_fine_tune_and_not_a_copy(tmp_path):
    def name(folder, dtype="float32"):
        return fingerprint(open_checkpoint(folder), dtype)

    assert name(GOLDEN / "converted-v1") == name(GOLDEN / "llama/tied-llama3")
    copy = shutil.copytree(TRAINING / "target", tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"transformers_version": "9"}, sort_keys=True))
    names = {name(TRAINING / "target"), name(copy)}
    assert len(names) == 1

    names.add(name(copy, "bfloat16"))
    (copy / "config.json").write_text(json.dumps(config | {"rope_theta": 5.0}))
    names.add(name(copy))
    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.1.self_attn.q_proj.weight"] += 0.01
    save_file(tensors, copy / "model.safetensors")
    names.add(name(copy))
    assert len(names) == 4
