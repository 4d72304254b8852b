import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import ConfigError
from specjax.model.families.llama import LlamaConfig
from specjax.model.loading.config import read_config
from specjax.model.presets import all_presets, preset_config, random_model
from specjax.model.registry import abstract_model

PARAMETERS = {
    "llama-68m": 68_030_208,
    "llama-160m": 162_417_408,
    "smollm2-135m": 134_515_008,
    "smollm2-360m": 361_821_120,
    "smollm2-1.7b": 1_711_376_384,
    "tinyllama-1.1b": 1_100_048_384,
    "vicuna-7b": 6_738_415_616,
    "vicuna-13b": 13_015_864_320,
    "vicuna-33b": 32_528_943_616,
    "llama-2-7b": 6_738_415_616,
    "llama-2-13b": 13_015_864_320,
    "llama-2-70b": 68_976_648_192,
    "llama-3-8b": 8_030_261_248,
    "llama-3-70b": 70_553_706_496,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.2-3b": 3_212_749_824,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
    "mistral-7b": 7_248_023_552,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "gemma-3-1b": 999_885_952,
    # Less the vision tower's 416,866,032, and the projector's matrix and norm.
    "gemma-3-4b": 4_300_079_472 - 416_866_032 - 1152 * (2560 + 1),
    "gemma-3-12b": 12_187_325_040 - 416_866_032 - 1152 * (3840 + 1),
    "gemma-3-27b": 27_432_406_640 - 416_866_032 - 1152 * (5376 + 1),
    "glm-4-9b": 9_400_279_040,
    "granite-3.3-8b": 8_170_864_640,
    "phi-3-mini": 3_821_079_552,
    "phi-4": 14_659_507_200,
    "smollm3-3b": 3_075_098_624,
    "gpt-oss-20b": 20_914_757_184,
    "granite-3.1-1b-a400m": 1_334_628_352,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-30b-a3b": 30_532_122_624,
    # The text models alone, as transformers counts them.
    "qwen3-vl-8b": 8_190_735_360,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3-next-80b-a3b": 79_674_391_296,
    "nemotron-h-8b": 8_100_852_736,
    "mamba-codestral-7b": 7_285_403_648,
    # The text models alone, with each layer's scalar.
    "gemma-4-e2b": 4_628_569_379,
    "gemma-4-e4b": 7_463_013_418,
    "gemma-4-12b": 11_907_350_320,
    "gemma-4-26b-a4b": 25_233_141_790,
    "gemma-4-31b": 30_697_345_340,
}
TINY = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=64, num_layers=2, num_heads=2, num_kv_heads=1, head_dim=32
)


def count(module):
    return sum(leaf.size for leaf in jax.tree.leaves(module))


@pytest.mark.parametrize("name", all_presets())
def test_a_preset_has_the_published_number_of_parameters(name):
    assert count(abstract_model(preset_config(name), "bfloat16")) == PARAMETERS[name]


@pytest.mark.hub
def test_a_preset_equals_the_published_config():
    published = read_config(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert dataclasses.replace(published, eos_token_ids=()) == preset_config("smollm2-135m")


def test_random_weights_follow_the_seed_and_differ_between_layers():
    model, again, other = (random_model(TINY, jnp.bfloat16, seed) for seed in (1, 1, 2))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"bfloat16"}
    weight = model.layers[0].mlp.down.weight[...]
    assert np.array_equal(weight, again.layers[0].mlp.down.weight[...])
    assert not np.array_equal(weight, other.layers[0].mlp.down.weight[...])
    assert not np.array_equal(weight, model.layers[1].mlp.down.weight[...])
    assert np.asarray(weight, np.float32).std() == pytest.approx(0.02, rel=0.1)
    assert np.all(np.asarray(model.layers[1].mlp.norm.weight[...]) == 1)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ConfigError, match="llama-68m"):
        random_model("llama-5", jnp.float32)
