"""The dense Granite: a Llama that scales its embeddings, its attention scores, each layer's updates and its logits."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specjax.cache.spec import Cache
from specjax.checkpoint.settings import Json, setting
from specjax.kernels.invariant import stored
from specjax.model.families.llama import LlamaConfig, llama_attention, llama_biases
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block, Hidden
from specjax.model.layers.experts import feed_forward
from specjax.model.layers.mlp import MLP, FeedForward
from specjax.model.layers.rope import Rotation
from specjax.model.loading.common_settings import common_fields, refuse_windows
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer

_3_3 = {
    "vocab_size": 49_159,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 1 / 128,
    "residual_multiplier": 0.22,
    "logits_scaling": 16.0,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaConfig):
    input_scale: float  # unlike `embedding_scale`, of a prompt's vectors too
    attention_scale: float
    residual_scale: float


class GraniteBlock(Block):
    def __init__(self, config: GraniteConfig, dtype: DTypeLike, attention: Attention, mlp: FeedForward) -> None:
        super().__init__(config.create_norm(dtype), attention, mlp)
        self.residual_scale = config.residual_scale

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        with jax.named_scope("attention"):
            update, cache = self.attention(x, rotation, cache, layer, norm=self.norm)
            x = stored(x + self.residual_scale * update)
        with jax.named_scope("mlp"):
            return stored(x + self.residual_scale * feed_forward(self.mlp, x, cache)), cache


class Granite(Transformer):
    architectures: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)
    presets: ClassVar[Mapping[str, Json]] = {"granite-3.3-8b": _3_3 | sizes(40, 4096, 12_800, 32, 8)}

    @classmethod
    def read_config(cls, settings: Json) -> GraniteConfig:
        refuse_windows(settings)
        return GraniteConfig(
            **common_fields(settings),
            **llama_biases(settings),
            input_scale=setting(settings, "embedding_multiplier", float),
            attention_scale=setting(settings, "attention_multiplier", float),
            residual_scale=setting(settings, "residual_multiplier", float),
            logit_scale=1 / setting(settings, "logits_scaling", float),
        )

    @classmethod
    def create_block(cls, config: GraniteConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
        attention = llama_attention(config, dtype, rngs, scale=config.attention_scale)
        return GraniteBlock(config, dtype, attention, MLP(config, dtype, rngs, bias=config.mlp_bias))

    def embed(self, tokens: Int[Array, "B Q"]) -> Hidden:
        assert isinstance(self.config, GraniteConfig)
        return self.config.input_scale * super().embed(tokens)
