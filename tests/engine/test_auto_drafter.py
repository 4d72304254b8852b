"""`drafter="auto"`, and the notes of trained drafters that it reads. Nothing here decodes."""

import shutil

import jax.numpy as jnp
import pytest
from safetensors.numpy import load_file, save_file

from specjax import LLM, DrafterConfig, DrafterError, load_drafter
from specjax.checkpoint.folder import open_checkpoint
from specjax.engine.setup.auto_drafter import published_for
from specjax.engine.setup.trained_drafters import note_trained, trained_for
from specjax.model.draft.export import export_medusa
from specjax.model.draft.medusa import random_medusa
from specjax.model.saving import save_model
from tests.engine.test_mtp import with_head
from tests.tiny_models import TINY, tiny_model


@pytest.fixture(autouse=True)
def no_notes(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def chosen(model, drafter="auto", **options):
    llm = LLM(model, drafter, max_model_len=32, max_num_seqs=1, **options)
    return type(llm._runner.speculator.drafter).__name__, llm.drafter_note


def saved(folder, seed=0):
    save_model(tiny_model(seed), folder)
    return folder


def trained(target, folder, tokens_per_round, seed=0):
    export_medusa(random_medusa(TINY, jnp.float32, seed), folder)
    note_trained(open_checkpoint(target), folder, tokens_per_round)
    return folder


def test_the_models_own_head_comes_first_and_one_that_does_not_load_is_named(tmp_path):
    folder = with_head("qwen3_5_text", tmp_path)
    assert chosen(folder) == ("Eagle", "Drafter: the model's own MTP head.")
    tensors = load_file(folder / "model.safetensors")
    del tensors["mtp.fc.weight"]
    save_file(tensors, folder / "model.safetensors")
    kind, note = chosen(folder)
    assert kind == "Suffix" and "Passed over the model's own MTP head" in note and "mtp.fc.weight" in note


def test_then_the_best_that_was_trained_for_these_very_weights(tmp_path):
    target, fine_tune = saved(tmp_path / "target"), saved(tmp_path / "fine-tune", seed=1)
    assert chosen(target) == ("Suffix", "Drafter: suffix lookup. `specjax train` makes a stronger one.")
    best, gone, other = (trained(target, tmp_path / f"héad {score}", score) for score in (3.0, 2.5, 2.0))
    kind, note = chosen(shutil.copytree(target, tmp_path / "a copy"))
    assert kind == "Medusa" and str(best) in note
    assert chosen(fine_tune)[0] == "Suffix"

    shutil.rmtree(gone)
    shutil.rmtree(best)
    export_medusa(random_medusa(TINY, jnp.float32, seed=5), best)
    [notes] = (tmp_path / "data/specjax/drafters").iterdir()
    (notes / "damaged.json").write_text("[")
    assert trained_for(open_checkpoint(target)) == [other]


def test_published_drafters_are_named_and_not_fetched(tmp_path):
    kind, note = chosen(saved(tmp_path / "qwen3-8b"))
    assert kind == "Suffix" and "deepseek-ai/dspark_qwen3_8b_block7" in note
    assert published_for("meta-llama/Meta-Llama-3.1-8B-Instruct") and not published_for("Qwen/Qwen3-8B-Base")


def test_other_rules_and_none_are_plain_and_settings_are_refused():
    model = tiny_model()
    assert chosen(model) == ("Suffix", "Drafter: suffix lookup.")
    assert chosen(model, "none") == ("Plain", None)
    for rule in ("rejection", "typical"):
        kind, note = chosen(model, acceptance=rule)
        assert kind == "Plain" and "would change the text" in note
    for name in ("auto", "none"):
        with pytest.raises(DrafterError, match="name a drafter to set depth"):
            LLM(model, DrafterConfig(name, depth=3))
    with pytest.raises(DrafterError, match="is for LLM and the commands"):
        load_drafter("auto", model)
