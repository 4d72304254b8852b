import json

import pytest

from specjax.errors import CheckpointError
from specjax.model.checkpoint import config_from_json, open_checkpoint, read_config
from specjax.model.config import LlamaConfig
from specjax.model.rope import LinearScaling, Llama3Scaling, RopeConfig

MINIMAL = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}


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
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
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
