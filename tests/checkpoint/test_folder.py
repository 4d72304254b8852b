import json
import shutil

import numpy as np
import pytest

from specjax.checkpoint.folder import open_checkpoint, stored_dtype
from specjax.errors import CheckpointError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
WEIGHTS = [
    ("plain", "model.safetensors"),
    ("sharded-biases", "model-00002-of-00003.safetensors"),
    ("bin-tied", "pytorch_model.bin"),
    ("bin-legacy-sharded", "pytorch_model-00002-of-00002.bin"),
]


def refusal(source):
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_index(folder, **shards):
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"weight_map": json.loads(path.read_text())["weight_map"] | shards}))


def test_a_path_may_start_at_home(copy_of, monkeypatch):
    folder = copy_of("plain")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert open_checkpoint("~/my modèle").folder == folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_may_be_saved_in_any_unicode_encoding(copy_of, encoding):
    path = copy_of("plain") / "config.json"
    text = path.read_text()
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert open_checkpoint(path.parent).config == json.loads(text)


@pytest.mark.parametrize(("text", "cause"), [('{\n"a": 1\n"b": 2}', "line 3"), ("[]", "JSON object")])
def test_a_broken_config_is_explained(copy_of, text, cause):
    folder = copy_of("plain")
    (folder / "config.json").write_text(text)
    assert cause in refusal(folder)


@pytest.mark.parametrize(("case", "name"), WEIGHTS)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-30], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: LFS_POINTER, "git lfs pull"),
        (lambda data: b"GGUF" + data, "GGUF"),
    ],
)
def test_a_bad_weight_file_is_named_on_opening(copy_of, case, name, damage, cause):
    path = copy_of(case) / name
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(path.parent)
    assert name in message
    assert cause in message


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00003.safetensors"])
def test_a_missing_file_is_named(copy_of, name):
    folder = copy_of("sharded-biases")
    (folder / name).unlink()
    assert f"{name} is missing" in refusal(folder)


def test_what_is_not_a_checkpoint_is_explained(tmp_path, golden):
    assert "no weights" in refusal(tmp_path)
    assert "no folder" in refusal(str(tmp_path / "absent"))
    assert "no folder" in refusal("~no-such-user/model")
    assert "pass the folder" in refusal(golden / "llama" / "plain" / "model.safetensors")
    (tmp_path / "model.Q4.gguf").write_bytes(b"GGUF")
    assert "GGUF format" in refusal(tmp_path)
    assert "GGUF format" in refusal(tmp_path / "model.Q4.gguf")


@pytest.mark.parametrize("shard", ["../out.safetensors", "{parent}/out.safetensors", "..\\out.safetensors", "..", 3])
def test_an_index_cannot_name_a_file_outside_its_folder(copy_of, golden, shard):
    folder = copy_of("sharded-biases")
    shutil.copy(golden / "llama" / "plain" / "model.safetensors", folder.parent / "out.safetensors")
    edit_index(folder, **{"lm_head.weight": shard.format(parent=folder.parent) if isinstance(shard, str) else shard})
    assert "not a file in its own folder" in refusal(folder)


def test_an_index_that_does_not_match_its_shards_is_refused(copy_of):
    folder = copy_of("sharded-biases")
    edit_index(folder, ghost="model-00001-of-00003.safetensors")
    assert "lacks 'ghost'" in refusal(folder)


def test_safetensors_are_preferred_to_a_pickle(copy_of):
    folder = copy_of("plain")
    (folder / "pytorch_model.bin").write_bytes(LFS_POINTER)
    assert "lm_head.weight" in open_checkpoint(folder).tensors


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("plain", "model.safetensors", "medusa_lm_head.safetensors"),
        ("bin-tied", "pytorch_model.bin", "medusa_lm_head.pt"),
    ],
)
def test_medusa_files_are_found(copy_of, case, old, new):
    folder = copy_of(case)
    (folder / old).rename(folder / new)
    assert open_checkpoint(folder).tensors["lm_head.weight"].read().shape == (48, 16)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_most_of_the_weights_decide_the_stored_dtype(copy_of, key):
    folder = copy_of("plain", {"model.norm.weight": np.ones(16, np.float16)}, **{key: "float16"})
    assert stored_dtype(open_checkpoint(folder)) == np.float32
