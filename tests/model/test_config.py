import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import CheckpointError, ConfigError
from specjax.model.draft.layers_config import layers_from_json, layers_to_json
from specjax.model.families.llama import LlamaConfig
from specjax.model.layers.rope import LinearScaling, Llama3Scaling, RopeConfig
from specjax.model.loading.config import config_from_json, read_config
from specjax.model.presets import all_presets, preset_config

MINIMAL = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
YARN_CASES = [
    json.loads(line) for line in (Path(__file__).parents[1] / "golden/llama/yarn.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("nulls", [(), ("head_dim", "num_key_value_heads", "rope_scaling", "eos_token_id")])
def test_missing_and_null_keys_get_the_defaults_of_transformers(nulls):
    assert config_from_json(MINIMAL | dict.fromkeys(nulls)) == LlamaConfig(
        vocab_size=9, hidden_size=8, intermediate_size=6, num_layers=1, num_heads=2, num_kv_heads=2, head_dim=4
    )


@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize(
    ("kind", "settings", "scaling"),
    [
        ("default", {}, None),
        ("linear", {"factor": 2}, LinearScaling(2)),
        ("llama3", LLAMA3, Llama3Scaling(8, 1, 4, 64)),
    ],
)
def test_every_spelling_of_rope_means_the_same(key, kind, settings, scaling):
    flat = {"rope_theta": 500, "rope_scaling": {key: kind, **settings}}
    nested = {"rope_parameters": {key: kind, "rope_theta": 500.0, **settings}}
    for spelling in (flat, nested):
        assert config_from_json(MINIMAL | spelling).rope == RopeConfig(500.0, scaling)


@pytest.mark.parametrize("case", YARN_CASES, ids=lambda case: case["name"])
def test_each_option_of_yarn_matches_transformers_in_both_spellings(case):
    config = config_from_json(MINIMAL | case["settings"])
    np.testing.assert_allclose(config.rope.frequencies(config.head_dim), case["frequencies"], rtol=2e-6)
    assert config.rope.attention_factor == pytest.approx(case["attention_factor"])

    scaling = dict(case["settings"]["rope_parameters"])
    flat = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": {"type": scaling.pop("rope_type"), **scaling}}
    assert config_from_json(MINIMAL | case["settings"] | {"rope_parameters": None} | flat) == config
    assert config_from_json(layers_to_json(config)) == config


def test_yarn_added_to_a_saved_config_keeps_its_theta_and_extends_its_context():
    saved = {"max_position_embeddings": 40_960, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    config = config_from_json(MINIMAL | saved | {"rope_scaling": YARN})
    assert (config.rope.theta, config.rope.scaling.factor, config.max_positions) == (1e6, 4, 131_072)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen2", "sliding_window": 131_072, "use_sliding_window": False, "max_window_layers": 0},
        {"model_type": "qwen2", "sliding_window": 16},
        {"model_type": "qwen3", "sliding_window": None, "layer_types": ["full_attention"]},
        {"model_type": "mistral", "sliding_window": None},
    ],
)
def test_a_window_that_is_switched_off_loads(settings):
    assert config_from_json(MINIMAL | {"num_key_value_heads": 1} | settings).num_layers == 1


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"model_type": "mistral"}, (4096, 4096)),
        ({"model_type": "mistral", "sliding_window": 16, "use_sliding_window": False}, (16, 16)),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, (None, 4096)),
    ],
)
def test_a_window_is_read_and_is_never_dropped_by_an_export(settings, windows):
    config = config_from_json(MINIMAL | {"num_key_value_heads": 1, "num_hidden_layers": 2} | settings)
    assert config.windows == windows
    with pytest.raises(ConfigError, match="sliding window"):
        layers_to_json(config)


@pytest.mark.parametrize("attention_bias", [False, True])
def test_qwen2_has_its_own_biases_whatever_llamas_key_says(attention_bias):
    qwen2 = {"model_type": "qwen2", "num_key_value_heads": 1, "attention_bias": attention_bias}
    config = config_from_json(MINIMAL | qwen2)
    assert config.qkv_bias and not config.out_bias


def test_a_written_config_reads_back_the_same_or_is_refused():
    biased = {"qkv_bias": True, "out_bias": True, "mlp_bias": True, "rope": RopeConfig(500.0, LinearScaling(2.0))}
    named = ("llama-3.2-1b", "mistral-7b", "qwen2.5-7b", "qwen3-8b")
    for config in (
        *(layers_from_json(all_presets()[name]) for name in named),
        dataclasses.replace(preset_config("llama-68m"), **biased),
    ):
        assert layers_from_json(layers_to_json(config)) == config
    with pytest.raises(ConfigError, match="no model_type"):
        layers_to_json(dataclasses.replace(preset_config("qwen3-8b"), mlp_bias=True))


def test_vicuna_16k_gets_its_whole_context():
    vicuna = {"max_position_embeddings": 4096, "max_sequence_length": 16384}
    assert config_from_json(MINIMAL | vicuna).max_positions == 16384


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({"model_type": "jamba"}, "jamba"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn"}}, "no factor"),
        ({"rope_scaling": YARN | {"factor": 0.5}}, "at least 1"),
        ({"rope_scaling": YARN | {"beta_slow": 64}}, "beta_slow"),
        ({"rope_scaling": YARN | {"attn_factor": 0.88}}, "attn_factor"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta"),
        ({"rope_scaling": {"factor": 2}}, "factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "llama3", **LLAMA3, "high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "8"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "3 key heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_cannot_be_honoured_is_named(settings, named):
    with pytest.raises(CheckpointError, match=named):
        config_from_json(MINIMAL | settings)


def test_another_architecture_is_named_with_its_source(copy_of):
    with pytest.raises(CheckpointError, match=r"my modèle.*LlamaForSequenceClassification"):
        read_config(open_checkpoint(copy_of("plain", architectures=["LlamaForSequenceClassification"])))


def test_eos_ids_come_from_both_files(copy_of):
    folder = copy_of("plain", eos_token_id=[5, 3])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 7]}))
    assert read_config(open_checkpoint(folder)).eos_token_ids == (5, 3, 7)


def test_a_family_that_is_scaled_by_default_lends_its_scaling_only_to_a_file_without_one():
    sizes = {"model_type": "gpt_oss", "hidden_size": 64, "num_hidden_layers": 2}
    default = config_from_json(sizes).rope
    own = config_from_json(sizes | {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}).rope
    assert (default.theta, default.scaling.factor, default.scaling.truncate) == (150_000, 32, False)
    assert (own.theta, own.scaling.factor, own.scaling.truncate) == (150_000, 2, True)
