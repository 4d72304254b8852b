"""Mixtral: a Mistral whose MLPs are mixtures of experts."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.settings import Json
from specjax.model.config import ModelConfig
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block
from specjax.model.layers.experts import gated_mixture
from specjax.model.layers.router import ExpertSizes
from specjax.model.loading.common_settings import common_fields, window_in_every_layer
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer
from specjax.model.weight_map import EXPERT_WEIGHTS, STANDARD_WEIGHTS

_V0_1 = {
    "vocab_size": 32_000,
    "max_position_embeddings": 32_768,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtralConfig(ModelConfig):
    experts: ExpertSizes


class Mixtral(Transformer):
    architectures = ("MixtralForCausalLM",)
    weight_map = STANDARD_WEIGHTS.with_block(
        {
            "mlp.router.linear": ("block_sparse_moe.gate",),
            "mlp.experts.up": ("block_sparse_moe.experts.*.w1", "block_sparse_moe.experts.*.w3"),
            "mlp.experts.down": ("block_sparse_moe.experts.*.w2",),
        },
        EXPERT_WEIGHTS.block,
        *EXPERT_WEIGHTS.spellings,
    )
    presets: ClassVar[Mapping[str, Json]] = {"mixtral-8x7b": _V0_1 | sizes(32, 4096, 14_336, 32, 8)}

    @classmethod
    def read_config(cls, settings: Json) -> MixtralConfig:
        windows = window_in_every_layer(settings)
        return MixtralConfig(**common_fields(settings), windows=windows, experts=ExpertSizes.read(settings))

    @classmethod
    def create_block(cls, config: MixtralConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
        attention = Attention(config, dtype, rngs)
        return Block(config.create_norm(dtype), attention, gated_mixture(config, config.experts, dtype, rngs))
