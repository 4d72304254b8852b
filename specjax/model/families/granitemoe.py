"""Granite with mixtures of experts in place of its MLPs."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.settings import Json
from specjax.errors import CheckpointError
from specjax.model.families.granite import Granite, GraniteBlock, GraniteConfig
from specjax.model.families.llama import llama_attention
from specjax.model.layers.block import Block
from specjax.model.layers.experts import gated_mixture
from specjax.model.layers.router import ExpertSizes
from specjax.model.presets import sizes
from specjax.model.weight_map import STANDARD_WEIGHTS

_A400M = {
    "vocab_size": 49_155,
    "max_position_embeddings": 131_072,
    "rope_theta": 1.5e6,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 1 / 64,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteMoeConfig(GraniteConfig):
    experts: ExpertSizes


class GraniteMoe(Granite):
    architectures = ("GraniteMoeForCausalLM",)
    weight_map = STANDARD_WEIGHTS.with_block(
        {
            "mlp.router.linear": ("block_sparse_moe.router.layer",),
            "mlp.experts.up": ("block_sparse_moe.input_linear",),
            "mlp.experts.down": ("block_sparse_moe.output_linear",),
        },
        {
            "mlp.router.linear": ("block_sparse_moe.router",),
            "mlp.experts.up.weight": ("block_sparse_moe.experts.gate_up_proj",),
            "mlp.experts.down.weight": ("block_sparse_moe.experts.down_proj",),
        },
    )
    presets: ClassVar[Mapping[str, Json]] = {"granite-3.1-1b-a400m": _A400M | sizes(24, 1024, 512, 16, 8)}

    @classmethod
    def read_config(cls, settings: Json) -> GraniteMoeConfig:
        dense = super().read_config(settings)
        if dense.mlp_bias:
            raise CheckpointError("config.json has mlp_bias, which its model_type cannot have")
        return GraniteMoeConfig(**vars(dense), experts=ExpertSizes.read(settings))

    @classmethod
    def create_block(cls, config: GraniteConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
        assert isinstance(config, GraniteMoeConfig)
        attention = llama_attention(config, dtype, rngs, scale=config.attention_scale)
        return GraniteBlock(config, dtype, attention, gated_mixture(config, config.experts, dtype, rngs))
