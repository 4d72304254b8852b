import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import LLM, CheckpointError, ConfigError, load_model, save_model
from specjax.model.quantize import quantize
from tests.model.test_families import FOLDERS, assert_golden
from tests.tiny_models import blurred, tiny_model
from tests.tiny_tokenizers import byte_level


@pytest.mark.parametrize("name", FOLDERS)
def test_a_saved_folder_has_the_tensors_and_the_settings_that_transformers_wrote(name, tmp_path):
    folder = save_model(load_model(FOLDERS[name]), tmp_path / "saved")
    assert_golden(load_model(folder, "float32"), name)
    if "text_config" not in json.loads((FOLDERS[name] / "config.json").read_text()):  # or only the text model is kept
        saved, original = (load_file(each / "model.safetensors") for each in (folder, FOLDERS[name]))
        assert saved.keys() == original.keys() and all(np.array_equal(saved[key], original[key]) for key in saved)
        saved, original = (json.loads((each / "config.json").read_text()) for each in (folder, FOLDERS[name]))
        assert {key for key in original if saved[key] != original[key]} <= {"eos_token_id"}


@pytest.mark.parametrize("name", [name for name in FOLDERS if name != "chatglm"])  # which only its own code loads
def test_transformers_loads_it(name, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(save_model(load_model(FOLDERS[name], "float32"), tmp_path))
    golden = np.load(FOLDERS[name] / "expected.npz")
    np.testing.assert_allclose(theirs(torch.tensor(golden["tokens"])).logits.detach(), golden["logits"], atol=1e-4)


def test_it_writes_over_its_own_folder_and_no_other_and_can_bring_a_tokenizer(tmp_path, copy_of):
    byte_level().save_pretrained(tmp_path / "words")
    model = tiny_model(vocab_size=320)
    save_model(blurred(model), tmp_path / "out")
    folder = save_model(model, tmp_path / "out", tokenizer=tmp_path / "words")
    np.testing.assert_array_equal(load_model(folder).norm.weight[...], model.norm.weight[...])
    assert LLM(folder).tokenizer.encode("a")
    with pytest.raises(CheckpointError, match="did not write"):
        save_model(model, copy_of("plain"))


def test_what_a_config_cannot_say_is_refused(tmp_path):
    gemma = load_model(FOLDERS["gemma3_text"])
    changed = gemma.configured(rope=dataclasses.replace(gemma.config.rope, theta=5.0))
    for model, message in (
        (quantize(gemma, "int8"), "floats"),
        (changed, "were changed"),
        (tiny_model(logit_scale=2.0), "made in memory"),
    ):
        with pytest.raises(ConfigError, match=message):
            save_model(model, tmp_path)
    assert not list(tmp_path.iterdir())
