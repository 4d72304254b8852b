"""Llama 2 to 3.3, and the models with its layers: Vicuna, TinyLlama and SmolLM2. Drafters' heads have them too."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.settings import Json, setting
from specjax.model.config import ModelConfig
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block
from specjax.model.layers.mlp import MLP
from specjax.model.layers.rope import RopeConfig
from specjax.model.loading.common_settings import common_fields, refuse_windows
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer

_LLAMA_1 = {"vocab_size": 32_000}
_LLAMA_2 = _LLAMA_1 | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_LLAMA_3 = {"vocab_size": 128_256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0}
_SCALING = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA_3_1 = _LLAMA_3 | {"max_position_embeddings": 131_072, "rope_scaling": _SCALING | {"factor": 8.0}}
_LLAMA_3_2 = _LLAMA_3_1 | {"rope_scaling": _SCALING | {"factor": 32.0}, "tie_word_embeddings": True}
_SMOLLM_2 = _LLAMA_3 | {"vocab_size": 49_152, "rope_theta": 100_000.0, "tie_word_embeddings": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    model_type: str = "llama"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @classmethod
    def sized_like(cls, target: ModelConfig, num_layers: int) -> Self:
        """Plain layers with a target's width, heads and vocabulary, for a drafter."""
        names = ("vocab_size", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim", "norm_eps")
        shared = {name: getattr(target, name) for name in names}
        return cls(
            **shared, num_layers=num_layers, max_positions=target.max_positions, rope=RopeConfig(target.rope.theta)
        )


def llama_attention(
    config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs, *, scale: float | None = None, inputs: int | None = None
) -> Attention:
    parts = {"qkv_bias": config.qkv_bias, "out_bias": config.out_bias, "qk_norm": config.qk_norm}
    return Attention(config, dtype, rngs, **parts, scale=scale, inputs=inputs)


def llama_block(config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs, *, input_norm: bool = True) -> Block:
    norm = config.create_norm(dtype) if input_norm else None
    return Block(norm, llama_attention(config, dtype, rngs), MLP(config, dtype, rngs, bias=config.mlp_bias))


def llama_biases(settings: Json) -> dict[str, Any]:
    attention = setting(settings, "attention_bias", bool, False)
    return {"qkv_bias": attention, "out_bias": attention, "mlp_bias": setting(settings, "mlp_bias", bool, False)}


class Llama(Transformer):
    # The later names are those of a model that was saved with a drafter's head.
    architectures: ClassVar[tuple[str, ...]] = (
        "LlamaForCausalLM",
        "LLaMAForCausalLM",
        "MedusaModelLlama",
        "EagleLlamaForCausalLM",
    )
    presets: ClassVar[Mapping[str, Json]] = {
        "llama-68m": _LLAMA_1 | sizes(2, 768, 3072, 12, 12),
        "llama-160m": _LLAMA_1 | sizes(12, 768, 3072, 12, 12),
        "smollm2-135m": _SMOLLM_2 | sizes(30, 576, 1536, 9, 3),
        "smollm2-360m": _SMOLLM_2 | sizes(32, 960, 2560, 15, 5),
        "smollm2-1.7b": _SMOLLM_2 | sizes(24, 2048, 8192, 32, 32) | {"rope_theta": 130_000.0},
        "tinyllama-1.1b": _LLAMA_1 | sizes(22, 2048, 5632, 32, 4) | {"rms_norm_eps": 1e-5},
        "vicuna-7b": _LLAMA_1 | sizes(32, 4096, 11_008, 32, 32),
        "vicuna-13b": _LLAMA_1 | sizes(40, 5120, 13_824, 40, 40),
        "vicuna-33b": _LLAMA_1 | sizes(60, 6656, 17_920, 52, 52),
        "llama-2-7b": _LLAMA_2 | sizes(32, 4096, 11_008, 32, 32),
        "llama-2-13b": _LLAMA_2 | sizes(40, 5120, 13_824, 40, 40),
        "llama-2-70b": _LLAMA_2 | sizes(80, 8192, 28_672, 64, 8),
        "llama-3-8b": _LLAMA_3 | sizes(32, 4096, 14_336, 32, 8),
        "llama-3-70b": _LLAMA_3 | sizes(80, 8192, 28_672, 64, 8),
        "llama-3.2-1b": _LLAMA_3_2 | sizes(16, 2048, 8192, 32, 8),
        "llama-3.2-3b": _LLAMA_3_2 | sizes(28, 3072, 8192, 24, 8),
        "llama-3.1-8b": _LLAMA_3_1 | sizes(32, 4096, 14_336, 32, 8),
        "llama-3.1-70b": _LLAMA_3_1 | sizes(80, 8192, 28_672, 64, 8),
    }

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        refuse_windows(settings)
        return LlamaConfig(**common_fields(settings) | llama_biases(settings))

    @classmethod
    def create_block(cls, config: LlamaConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
        return llama_block(config, dtype, rngs)
