"""Qwen3 with mixtures of experts in place of its MLPs, or of some of them."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.settings import Json, setting
from specjax.model.config import ModelConfig
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block
from specjax.model.layers.experts import gated_mixture
from specjax.model.layers.mlp import MLP
from specjax.model.layers.router import ExpertSizes
from specjax.model.loading.common_settings import common_fields, window_in_every_layer
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer
from specjax.model.weight_map import EXPERT_WEIGHTS

_A3B = {
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(ModelConfig):
    attention_bias: bool
    experts: ExpertSizes
    normalize_routing: bool
    dense_layers: tuple[int, ...]


def dense_layers(settings: Json) -> tuple[int, ...]:
    """Those that have a plain MLP."""
    listed = settings.get("mlp_only_layers") or []
    step = setting(settings, "decoder_sparse_step", int, 1)
    layers = range(setting(settings, "num_hidden_layers", int))
    return tuple(layer for layer in layers if layer in listed or (layer + 1) % step)


class Qwen3Moe(Transformer):
    architectures = ("Qwen3MoeForCausalLM",)
    weight_map = EXPERT_WEIGHTS
    presets: ClassVar[Mapping[str, Json]] = {"qwen3-30b-a3b": _A3B | sizes(48, 2048, 6144, 32, 4)}

    @classmethod
    def read_config(cls, settings: Json) -> Qwen3MoeConfig:
        return Qwen3MoeConfig(
            **common_fields(settings),
            windows=window_in_every_layer(settings),
            attention_bias=setting(settings, "attention_bias", bool, False),
            experts=ExpertSizes.read(settings, "moe_intermediate_size"),
            normalize_routing=setting(settings, "norm_topk_prob", bool, False),
            dense_layers=dense_layers(settings),
        )

    @classmethod
    def create_block(cls, config: Qwen3MoeConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
        norm = config.create_norm(dtype)
        bias = config.attention_bias
        attention = Attention(config, dtype, rngs, qkv_bias=bias, out_bias=bias, qk_norm=True)
        if index in config.dense_layers:
            return Block(norm, attention, MLP(config, dtype, rngs))
        mixture = gated_mixture(config, config.experts, dtype, rngs, normalize=config.normalize_routing)
        return Block(norm, attention, mixture)
