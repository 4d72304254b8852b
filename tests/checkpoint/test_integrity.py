"""Damage to what specjax wrote is found when it is opened."""

import json
import random
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import CheckpointError
from specjax.model.draft.eagle_loader import eagle_layout
from specjax.model.draft.export import export_eagle3, export_medusa
from specjax.model.draft.medusa_loader import medusa_layout
from specjax.model.loading.conversion import convert
from specjax.model.loading.kinds import load_model
from tests.conftest import GOLDEN
from tests.model.test_golden import assert_matches

TEMPLATE = "additional_chat_templates/tool_use.jinja"
TRAINED = {"eagle3": (eagle_layout, export_eagle3), "medusa": (medusa_layout, export_medusa)}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    source = shutil.copytree(GOLDEN / "llama" / "plain", root / "source")
    (source / TEMPLATE).parent.mkdir()
    for name in (TEMPLATE, "chat_template.jinja", "merges.txt", "tokenizer.json"):
        (source / name).write_text(json.dumps({"name": name}))
    return convert(source, root / "out")


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "copy")


def zeroed(data, rng, first=0):
    """With a run of zeros that starts at a byte that was not one."""
    start = rng.choice([index for index in range(first, len(data)) if data[index]])
    end = min(start + rng.choice([1, 64, 65_536]), len(data))
    return data[:start] + bytes(end - start) + data[end:]


def test_zeros_in_any_file_of_a_converted_folder_are_found(folder):
    rng = random.Random(0)
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    assert folder / TEMPLATE in paths
    for path in paths:
        data = path.read_bytes()
        for _ in range(5):
            path.write_bytes(zeroed(data, rng))
            with pytest.raises(CheckpointError, match=path.name):
                open_checkpoint(folder)
        path.write_bytes(data)
    assert open_checkpoint(folder).tensors


@pytest.mark.parametrize("name", ["generation_config.json", TEMPLATE])
def test_a_lost_side_file_is_missed(folder, name):
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        open_checkpoint(folder)


def test_settings_may_be_edited_by_hand(folder, caplog):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 777}))
    assert load_model(folder).config.max_positions == 777
    assert "config.json has changed" in caplog.text


def test_another_edit_is_kept_by_following_the_message(folder):
    (folder / "chat_template.jinja").write_text("mine")
    with pytest.raises(CheckpointError, match='remove its line from "crc32" in specjax'):
        open_checkpoint(folder)
    manifest = json.loads((folder / "specjax.json").read_text())
    del manifest["crc32"]["chat_template.jinja"]
    (folder / "specjax.json").write_text(json.dumps(manifest))
    assert open_checkpoint(folder).tensors


def test_a_checksum_cannot_name_a_file_outside_the_folder(folder):
    manifest = json.loads((folder / "specjax.json").read_text())
    (folder / "specjax.json").write_text(json.dumps(manifest | {"crc32": {"../copy/config.json": "0"}}))
    with pytest.raises(CheckpointError, match="not a file in its own folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize("kind", TRAINED)
def test_zeros_in_a_trained_drafter_are_found(kind, tmp_path):
    layout, export = TRAINED[kind]
    export(layout(open_checkpoint(GOLDEN / "training-v1" / kind)).load(), tmp_path)
    layout(open_checkpoint(tmp_path)).check()
    path = tmp_path / "model.safetensors"
    data = path.read_bytes()
    rng = random.Random(0)
    for _ in range(10):
        path.write_bytes(zeroed(data, rng, first=8 + int.from_bytes(data[:8], "little")))
        with pytest.raises(CheckpointError, match=r"model\.safetensors does not match its checksum"):
            open_checkpoint(tmp_path)


def test_a_drafter_that_another_library_has_trained_further_opens(tmp_path):
    folder = shutil.copytree(GOLDEN / "checksums-v1" / "drafter", tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: 2 * array for name, array in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    assert open_checkpoint(folder).tensors.keys() == tensors.keys()


def test_the_first_folders_with_checksums_still_open():
    stored = GOLDEN / "checksums-v1"
    assert json.loads((stored / "converted" / "specjax.json").read_text())["crc32"]
    assert_matches(load_model(stored / "converted", "float32"), GOLDEN / "llama" / "mistral", atol=2e-5)
    assert b"specjax_crc32" in (stored / "drafter" / "model.safetensors").read_bytes()
    medusa_layout(open_checkpoint(stored / "drafter")).check()
