"""What is special to Gemma 4. test_families.py has its logits."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import CheckpointError, ConfigError, DrafterError, load_model
from specjax.cache.layout import CacheLayout
from specjax.cache.spec import shared_sources
from specjax.engine.setup import kernel_plan
from specjax.kernels.choice import Choice
from specjax.model.adapters.prompt_vectors import with_vectors
from specjax.model.layers.rope import ProportionalScaling, RopeConfig
from specjax.model.loading.config import config_from_json
from specjax.model.loading.rope_config import rope_from_json, rope_to_json
from specjax.model.presets import preset_config
from specjax.model.registry import abstract_model
from tests.decode.reference import logits_of
from tests.devices import pretend_device
from tests.model.test_families import FOLDERS, assert_golden

SMALL = json.loads((FOLDERS["gemma4_text"] / "config.json").read_text())


def with_tensors(name, tmp_path, change):
    folder = shutil.copytree(FOLDERS[name], tmp_path / name)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_both_spellings_of_the_global_heads_mean_the_same():
    listed = json.loads((FOLDERS["gemma4"] / "config.json").read_text())["text_config"]
    published = {key: value for key, value in listed.items() if key != "per_layer_config"}
    published |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
    assert config_from_json(published) == config_from_json(listed)
    assert config_from_json(published | {"attention_k_eq_v": False}).global_heads == (2, 16)


def test_the_default_rope_is_taken_whole_or_not_at_all():
    assert config_from_json(SMALL | {"rope_parameters": None}).rope == RopeConfig(1e6, ProportionalScaling(0.25))
    for kind, scaling in (("default", None), ("proportional", ProportionalScaling(1.0))):
        ropes = SMALL["rope_parameters"] | {"full_attention": {"rope_type": kind, "rope_theta": 5.0}}
        rope = config_from_json(SMALL | {"rope_parameters": ropes}).rope
        assert rope == RopeConfig(5.0, scaling) == rope_from_json(rope_to_json(rope), 9, partial=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 99}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 47}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "num_experts"),
        ({"per_layer_config": {"2": {"head_dim": 16}}}, "and those alike"),
        ({"per_layer_config": {"0": {"intermediate_size": 16}}}, "intermediate_size in per_layer_config"),
        ({"per_layer_config": {layer: {"num_key_value_heads": 3} for layer in "24"}}, "do not divide"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused(changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        config_from_json(SMALL | changes)


def test_layers_that_read_anothers_keys_take_no_pages():
    model = abstract_model(preset_config("gemma-4-e2b"), "bfloat16")
    specs = model.cache_specs()
    assert shared_sources(specs) == {layer: 14 if layer % 5 == 4 else 13 for layer in range(15, 35)}
    groups = CacheLayout.sliding(specs, 0, drafter_has_pool=False).groups
    assert [(len(group.layers), group.head_dim, group.table) for group in groups] == [(12, 256, 1), (3, 512, 0)]
    with pytest.raises(ConfigError, match="Layer 34 reads the keys of layer 14"):
        model.configured(windows=(*model.config.windows[:-1], 9))
    with pytest.raises(DrafterError, match="cannot draft"):
        model.create_pool(1, 64)


def test_only_heads_of_512_are_left_to_xla(monkeypatch):
    pretend_device(monkeypatch, platform="gpu", compute_capability=(9, 0))
    plan = kernel_plan.kernel_plan(abstract_model(preset_config("gemma-4-e2b"), "bfloat16"))
    objection = Choice("xla", "it needs a head size of 64, 128 or 256, not 512")
    assert {name: choice for name, choice in plan.items() if choice.backend == "xla"} == {
        "attention, heads of 512": objection,
        "cache write, RoPE on 512 of 512": objection,
    }
    assert "matmul layer_embeddings.projection, 8960 x 1536" in plan


def test_unused_key_weights_are_passed_over_only_in_layers_that_make_no_keys(tmp_path):
    spare = np.ones((16, 32), np.float32)
    names = [f"model.layers.3.self_attn.{module}.weight" for module in ("k_proj", "v_proj", "k_norm")]
    folder = with_tensors("gemma4_text", tmp_path, lambda tensors: tensors | dict.fromkeys(names, spare))
    assert_golden(load_model(folder, "float32"), "gemma4_text")

    name = "model.language_model.layers.1.self_attn.v_proj.weight"
    with pytest.raises(CheckpointError, match="v_proj"):
        load_model(with_tensors("gemma4", tmp_path, lambda tensors: tensors | {name: spare}))


def test_experts_may_be_stored_one_by_one(tmp_path):
    def apart(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            prefix, _, leaf = name.rpartition(".")
            modules = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for expert, matrix in enumerate(tensors.pop(name)):
                for module, part in zip(modules, np.split(matrix, len(modules)), strict=True):
                    tensors[f"{prefix}.{expert}.{module}.weight"] = part
        return tensors

    assert_golden(load_model(with_tensors("gemma4", tmp_path, apart), "float32"), "gemma4")


@pytest.mark.slow
def test_a_prompts_vectors_get_the_layer_embeddings_that_an_image_gets_in_transformers():
    expected = np.load(FOLDERS["gemma4_text"] / "vectors.npz")
    count = len(expected["vectors"])
    model = with_vectors(load_model(FOLDERS["gemma4_text"], "float32"), expected["vectors"])
    tokens = np.load(FOLDERS["gemma4_text"] / "expected.npz")["tokens"]
    tokens[:, -count:] = model.config.vocab_size + np.arange(count)
    np.testing.assert_allclose(logits_of(model, tokens)[:, -count:], expected["logits"], atol=3e-5, rtol=0)
