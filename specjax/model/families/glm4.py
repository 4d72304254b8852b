"""GLM-4. Half of each head rotates, in neighbouring pairs. The later models have a norm after each half of a layer."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.settings import Json, setting
from specjax.model.config import ModelConfig
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block, SandwichBlock
from specjax.model.layers.mlp import MLP
from specjax.model.loading.common_settings import common_fields, refuse_windows
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer
from specjax.model.weight_map import STANDARD_WEIGHTS

_0414 = {"model_type": "glm4", "max_position_embeddings": 32_768, "rms_norm_eps": 1e-5}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Glm4Config(ModelConfig):
    qkv_bias: bool


class Glm4(Transformer):
    architectures = ("Glm4ForCausalLM", "GlmForCausalLM")
    weight_map = STANDARD_WEIGHTS.with_block(
        {
            "after_attention": ("post_self_attn_layernorm",),
            "mlp.gate_up": ("mlp.gate_up_proj",),
            "after_mlp": ("post_mlp_layernorm",),
        }
    )
    presets: ClassVar[Mapping[str, Json]] = {"glm-4-9b": _0414 | sizes(40, 4096, 13_696, 32, 2)}

    @classmethod
    def read_config(cls, settings: Json) -> Glm4Config:
        refuse_windows(settings)
        fields = common_fields(settings, partial_rope=True)
        fields["rope"] = dataclasses.replace(fields["rope"], interleaved=True)
        return Glm4Config(**fields, qkv_bias=setting(settings, "attention_bias", bool))

    @classmethod
    def create_block(cls, config: Glm4Config, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
        norm = config.create_norm(dtype)
        attention = Attention(config, dtype, rngs, qkv_bias=config.qkv_bias)
        mlp = MLP(config, dtype, rngs)
        if config.model_type != "glm4":
            return Block(norm, attention, mlp)
        return SandwichBlock(norm, attention, config.create_norm(dtype), mlp, config.create_norm(dtype))
