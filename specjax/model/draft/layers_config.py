"""Between config.json and the Llama layers that drafters' heads are made of."""

import dataclasses
from typing import Any

from specjax.checkpoint.settings import Json
from specjax.errors import CheckpointError, ConfigError
from specjax.model.families.llama import LlamaConfig
from specjax.model.loading.config import config_from_json
from specjax.model.loading.rope_config import rope_to_json

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


def layers_from_json(raw: Json) -> LlamaConfig:
    config = config_from_json(raw)
    if type(config) is not LlamaConfig:
        raise CheckpointError(f"a drafter's layers must be Llama's, Mistral's or Qwen's, not {config.model_type}")
    return dataclasses.replace(config, model_type="llama")


def layers_to_json(config: LlamaConfig) -> dict[str, Any]:
    """As the first family that has such layers. A Mistral with no window is a Llama."""
    if any(config.windows):
        raise ConfigError("a model with a sliding window cannot be exported")
    model_type = _model_type(config)
    return {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        "hidden_act": "silu" if config.activation == "silu" else "gelu_pytorch_tanh",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
        "attention_bias": config.out_bias,
        "mlp_bias": config.mlp_bias,
        **rope_to_json(config.rope),
    }


def _model_type(config: LlamaConfig) -> str:
    if config.qkv_bias == config.out_bias and not (config.qk_norm and config.mlp_bias):
        return "qwen3" if config.qk_norm else "llama"
    if config.qkv_bias and not (config.out_bias or config.mlp_bias or config.qk_norm):
        return "qwen2"
    raise ConfigError("no model_type has this combination of qkv_bias, out_bias, mlp_bias and qk_norm")
