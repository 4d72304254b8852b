"""A family of a user's own, written with the public names alone. Its heads differ by layer."""

import dataclasses
import importlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from specjax import LLM, CheckpointError, ConfigError, DrafterError, ModelError, check_model, load_model, register_model
from specjax.model import MLP, Attention, Block, ModelConfig, Transformer, common_fields, registry
from specjax.model.loading.tensors import named_tensors
from tests.tiny_models import randomised

SETTINGS = {
    "model_type": "uneven",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}


class Uneven(Transformer):
    architectures = ("UnevenForCausalLM",)

    @classmethod
    def read_config(cls, settings):
        return ModelConfig(**common_fields(settings), windows=(None, 20, None))

    @classmethod
    def create_block(cls, config, index, dtype, rngs):
        heads = dataclasses.replace(config, head_dim=(8, 16, 4)[index], num_kv_heads=(2, 1, 4)[index])
        return Block(config.create_norm(dtype), Attention(heads, dtype, rngs), MLP(config, dtype, rngs))


class Peeking(Uneven):
    """It mixes in the neighbouring token of a pass, and keeps no state for that."""

    def embed(self, tokens):
        rows = super().embed(tokens)
        return rows + 0.1 * jnp.roll(rows, 1, axis=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_FAMILIES", registry._FAMILIES | {"uneven": Uneven})
    model = randomised(registry.abstract_model(Uneven.read_config(SETTINGS), "float32"))
    del registry._FAMILIES["uneven"]
    save_file(named_tensors(model, model.weight_map.names(3)), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    return tmp_path


def test_a_registered_family_loads_and_passes_the_check(folder):
    with pytest.raises(CheckpointError, match=r"'uneven' in config\.json is not supported, only bart, chatglm, "):
        load_model(folder)
    register_model("uneven", Uneven)
    model = load_model(folder)
    assert [(spec.kv_heads, spec.head_dim) for spec in model.cache_specs()] == [(2, 8), (1, 16), (4, 4)]
    assert "cached prefix" in check_model(model).errors
    with pytest.raises(ModelError, match="golden logits"):
        check_model(model, np.arange(4), np.ones((4, 32)))
    for drafter in (model, "self"):
        with pytest.raises(DrafterError, match="heads"):
            LLM(model, drafter)


@pytest.mark.slow
def test_the_check_finds_state_that_a_layer_does_not_declare(folder):
    register_model("uneven", Peeking)
    with pytest.raises(ModelError, match="plain steps"):
        check_model(folder)


def test_an_installed_package_offers_a_family_by_an_entry_point(folder, monkeypatch):
    (package := folder / "site" / "uneven-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: uneven\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[specjax.models]\nuneven = {__name__}:Uneven\nlost = nowhere:Lost\n")
    monkeypatch.syspath_prepend(package.parent)
    importlib.invalidate_caches()
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
    assert type(load_model(folder)).__name__ == "Uneven"
    with pytest.raises(ConfigError, match="Cannot import nowhere:Lost"):
        registry.family_of("lost")


def test_only_a_transformer_can_be_registered():
    with pytest.raises(ConfigError, match="subclass of Transformer"):
        register_model("mine", jax.Array)
