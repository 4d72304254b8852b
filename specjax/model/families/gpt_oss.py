"""gpt-oss: experts with biases and a clamped gate, sink logits in attention, and a window in every other layer."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.experts.parts import Pairing
from specjax.model.config import ModelConfig
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block
from specjax.model.layers.experts import Experts, MixtureOfExperts
from specjax.model.layers.router import ExpertSizes, SoftmaxRouter
from specjax.model.loading.common_settings import common_fields, windows_by_layer
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer
from specjax.model.weight_map import STANDARD_WEIGHTS

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_20B = {
    "num_local_experts": 32,
    "rope_theta": 150_000.0,
    "rope_scaling": _YARN,
    "head_dim": 64,
    "num_experts_per_tok": 4,
}

_WEIGHTS = STANDARD_WEIGHTS.with_block(
    {
        "attention.sink_logits": ("self_attn.sinks",),
        "mlp.router.linear": ("mlp.router",),
        "mlp.experts.up.weight": ("mlp.experts.gate_up_proj",),
        "mlp.experts.up.bias": ("mlp.experts.gate_up_proj_bias",),
        "mlp.experts.down.weight": ("mlp.experts.down_proj",),
        "mlp.experts.down.bias": ("mlp.experts.down_proj_bias",),
    }
)


@dataclasses.dataclass(frozen=True)
class ClampedGate:
    """A channel's gate and its value are neighbours, as they are stored."""

    pairing: ClassVar[Pairing] = "neighbours"
    alpha: float
    limit: float

    def __call__(self, *outputs: Float[Array, "... width"]) -> Float[Array, "... width"]:
        gate, value = (jnp.minimum(output, self.limit) for output in outputs)
        value = jnp.maximum(value, -self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (value + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOssConfig(ModelConfig):
    attention_bias: bool
    experts: ExpertSizes
    gate: ClampedGate


class GptOss(Transformer):
    architectures = ("GptOssForCausalLM",)
    weight_map = dataclasses.replace(_WEIGHTS, transposed_experts=True)
    presets: ClassVar[Mapping[str, Json]] = {"gpt-oss-20b": _20B | sizes(24, 2880, 2880, 64, 8)}

    @classmethod
    def read_config(cls, settings: Json) -> GptOssConfig:
        common = common_fields(settings)
        if common["activation"] != "silu":
            raise CheckpointError("config.json has a hidden_act other than silu, which its model_type cannot have")
        return GptOssConfig(
            **common,
            windows=windows_by_layer(settings),
            attention_bias=setting(settings, "attention_bias", bool, True),
            experts=ExpertSizes.read(settings),
            gate=ClampedGate(
                setting(settings, "swiglu_alpha", float, 1.702), setting(settings, "swiglu_limit", float, 7.0)
            ),
        )

    @classmethod
    def create_block(cls, config: GptOssConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
        bias = config.attention_bias
        attention = Attention(config, dtype, rngs, qkv_bias=bias, out_bias=bias, sink_logits=True)
        router = SoftmaxRouter(config.hidden_size, config.experts, dtype, rngs, bias=True)
        experts = Experts(config.hidden_size, config.experts, config.gate, dtype, rngs, bias=True)
        mixture = MixtureOfExperts(config.create_norm(dtype), router, experts)
        return Block(config.create_norm(dtype), attention, mixture)
