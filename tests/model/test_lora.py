"""Adapters against PEFT's logits; scripts/golden/lora.py writes them."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import SpecjaxError, load_model
from specjax.model.adapters.lora import NO_ADAPTER, Adapters, adaptable_layers
from specjax.model.adapters.lora_loader import read_lora
from tests.decode.reference import logits_of

LAYER = "base_model.model.model.layers.0."


@pytest.fixture(scope="module")
def model(golden):
    return load_model(golden / "llama" / "qwen2", "float32")


def test_each_row_of_a_batch_matches_peft_with_its_own_adapter(golden, model):
    folders, base = (
        [golden / "lora" / name for name in ("all-linear", "patterns")],
        np.load(golden / "llama/qwen2/expected.npz"),
    )
    loras = [read_lora(folder, model, 5) for folder in folders]
    slots = [Adapters.of(lora, adaptable_layers(model), 5, np.float32) for lora in loras]
    adapters = jax.tree.map(lambda *each: np.concatenate(each), *slots)

    found = logits_of(adapters.apply(model, np.array([1, NO_ADAPTER, 0])), base["tokens"].repeat(3, axis=0))
    expected = np.concatenate([np.load(folders[1] / "logits.npy"), base["logits"], np.load(folders[0] / "logits.npy")])
    np.testing.assert_allclose(found, expected, atol=3e-5, rtol=0)
    assert np.abs(expected[[0, 2]] - expected[1]).max(axis=(1, 2)).min() > 0.1


@pytest.mark.parametrize("start", [True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_model_alone_changes_nothing(golden, model, tmp_path, start):
    source = golden / "lora" / "patterns"
    path = shutil.copytree(source, tmp_path / "adapter") / "adapter_config.json"
    unused = {"init_lora_weights": start, "use_something_new": False, "something_config": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | unused))
    np.testing.assert_equal(*(read_lora(folder, model, 5) for folder in (path.parent, source)))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        *(
            ({"init_lora_weights": start}, {}, f"started with '{start}'")
            for start in ("astra", "OLoRA", "corda", "loftq", "lora_ga", "something_new")
        ),
        ({"kasa_config": {"beta": 0.1}}, {}, "kasa_config"),
        ({"use_something_new": True}, {}, "use_something_new"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({"lora_alpha": "big"}, {}, "lora_alpha"),
        ({}, {"base_model.model.lm_head.lora_A.weight": np.ones((4, 28))}, "lm_head"),
        ({}, {LAYER.replace("0", "2") + "mlp.up_proj.lora_A.weight": np.ones((4, 28))}, "layers.2"),
        ({}, {LAYER + "mlp.up_proj.lora_A.weight": np.ones((4, 27))}, "another model"),
        ({}, {LAYER + "mlp.up_proj.lora_A.weight": None}, "only one of"),
        ({}, {LAYER + "mlp.up_proj.lora_A.weight": np.full((4, 28), np.nan)}, "NaN"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(golden, model, tmp_path, settings, tensors, message):
    folder = shutil.copytree(golden / "lora" / "all-linear", tmp_path / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    changed = load_file(weights) | tensors
    save_file({name: value.astype(np.float32) for name, value in changed.items() if value is not None}, weights)
    with pytest.raises(SpecjaxError, match=message):
        read_lora(folder, model, 4)


def test_a_rank_past_the_limit_names_the_setting(golden, model):
    with pytest.raises(SpecjaxError, match="rank 4; raise max_lora_rank, which is 3"):
        read_lora(golden / "lora" / "all-linear", model, 3)
