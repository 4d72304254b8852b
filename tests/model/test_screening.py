"""Judging a checkpoint before its weights. test_hub.py shows that none are fetched."""

import dataclasses
import json

import pytest

from specjax import LLM, DrafterConfig
from specjax.checkpoint.folder import open_checkpoint
from specjax.checkpoint.hub import Snapshot
from specjax.engine.setup.loaded_model import LoadedModel
from specjax.errors import CheckpointError, ConfigError, DrafterError
from specjax.model.loading.config import read_config
from specjax.model.loading.kinds import head_kind, load_model, target_config
from specjax.model.loading.screening import check_head_fits, is_language_model, screen
from tests.conftest import GOLDEN

PLAIN = GOLDEN / "llama" / "plain"
FOLDERS = sorted(str(path.parent.relative_to(GOLDEN)) for path in GOLDEN.glob("*/*/config.json"))
FOLDERS.remove("quantized/gpt-oss-experts")  # a few tensors, and no model


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(LoadedModel, "load", lambda *_, **__: pytest.fail("The target's weights were asked for"))


@pytest.mark.parametrize("case", FOLDERS)
def test_nothing_that_loads_is_refused_or_mistaken_from_its_settings(case):
    whole = open_checkpoint(GOLDEN / case)
    early = dataclasses.replace(whole, tensors={}, on_hub=Snapshot("some/model", whole.folder, frozenset()))
    screen(early)
    assert head_kind(early) in (None, head_kind(whole))
    if head_kind(whole) is None or case in ("eagle/modelopt", "eagle/modelopt-early", "medusa/whole-model"):
        assert target_config(early) == target_config(whole)
    else:
        assert not is_language_model(early)
    if head_kind(early) in ("EAGLE", "DFlash"):
        check_head_fits(early, read_config(open_checkpoint(whole.folder.with_name("target"))))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("eagle3", "each EAGLE-3 head is trained for one model.*specjax train --kind eagle3"),
        ("EAGLE-3", "each EAGLE-3 head"),
        ("medusa", "specjax train --kind medusa"),
        ("dflash", "each DFlash drafter"),
        ("ngarm", "no drafter or folder called 'ngarm'"),
        ("", "no drafter or folder called ''"),
    ],
)
def test_a_bare_word_is_told_what_a_drafter_can_be(no_weights, monkeypatch, tmp_path, name, advice):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DrafterError, match=advice) as refusal:
        LLM(PLAIN, name)
    assert "ngram, suffix or self" in str(refusal.value)
    assert "login" not in str(refusal.value)


def test_a_folder_may_have_the_name_of_a_kind(no_weights, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eagle3").mkdir()
    with pytest.raises(CheckpointError, match="eagle3 has no weights"):
        LLM(PLAIN, "eagle3")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"generation_config": "auto"}, "num_beams"),
        ({"quantization": "nf4"}, "nf4"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype"),
    ],
)
def test_a_bad_setting_is_refused_before_the_weights(no_weights, copy_of, arguments, cause):
    folder = copy_of("plain")
    (folder / "generation_config.json").write_text(json.dumps({"num_beams": 4}))
    with pytest.raises(ConfigError, match=cause):
        LLM(folder, **arguments)


def test_a_revision_of_what_is_not_on_the_hub_is_refused(no_weights):
    with pytest.raises(CheckpointError, match="a revision is for a hub id"):
        load_model(PLAIN, revision="main")
    with pytest.raises(CheckpointError, match="a revision is for a hub id"):
        LLM(PLAIN, DrafterConfig(PLAIN, revision="main"))
    with pytest.raises(ConfigError, match="A revision is for a hub id"):
        LLM(load_model(PLAIN), revision="main")


@pytest.mark.parametrize("commit", ["1234567", "12e3456", "abc1234"])
def test_a_commit_stays_text_on_the_command_line(commit):
    assert DrafterConfig.parse(f"some/head,revision={commit},depth=2").revision == commit
