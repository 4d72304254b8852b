"""The dense Qwen3.5. Three layers in four are gated delta nets; attention has a gate."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.cache.spec import Cache
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.invariant import stored
from specjax.kernels.recurrent.tokens import Columns
from specjax.model.config import ModelConfig
from specjax.model.encoders.qwen_vision import QwenVision
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block, Hidden, Layer, RecurrentBlock
from specjax.model.layers.linear import Linear
from specjax.model.layers.mlp import MLP, FeedForward
from specjax.model.layers.recurrent import GatedDeltaNet, RecurrentSizes
from specjax.model.layers.rope import Rotation
from specjax.model.loading.common_settings import FULL, RECURRENT, common_fields, layer_types
from specjax.model.mtp_plan import PREFIX, MtpPlan
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer
from specjax.model.weight_map import STANDARD_WEIGHTS, USUAL_ROOT, Root, WeightMap
from specjax.paged_attention.heads import Heads

PUBLISHED = {"max_position_embeddings": 262_144, "rope_theta": 1e7}
_MIXER = {
    "mixer.qkv": ("linear_attn.in_proj_qkv",),
    "mixer.gate": ("linear_attn.in_proj_z",),
    "mixer.scalars": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "mixer.convolution": ("linear_attn.conv1d",),
    "mixer.log_rates": ("linear_attn.A_log",),
    "mixer.step_bias": ("linear_attn.dt_bias",),
    "mixer.norm": ("linear_attn.norm",),
    "mixer.out": ("linear_attn.out_proj",),
}
_MROPE = ("mrope_section", "mrope_interleaved")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Config(ModelConfig):
    attention_bias: bool
    layer_types: tuple[str, ...]
    recurrent: RecurrentSizes


class GatedAttention(Attention):
    """Each query is followed by a gate for its head's output."""

    def __init__(self, config: Qwen35Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        bias = config.attention_bias
        super().__init__(config, dtype, rngs, out_bias=bias, qk_norm=True)
        queries, *others = self.qkv.spec.parts
        parts = dataclasses.replace(queries, unit=2 * queries.unit), *others
        self.qkv = Linear(config.hidden_size, parts, dtype, rngs, split="column", bias=bias)

    def mix[C: Cache](self, projected: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        assert self.q_norm is not None and self.k_norm is not None
        fused = projected.reshape(*projected.shape[:-1], -1, self.head_dim)
        pairs, keys, values = jnp.split(fused, [2 * self.heads, 2 * self.heads + self.kv_heads], axis=-2)
        fused = jnp.concatenate([pairs[:, :, 0::2], keys, values], axis=-2)
        heads = Heads.of(fused, rotation.cos, rotation.sin, self.kv_heads, self.scale)
        mixed, cache = cache.attend(layer, heads.replace(norms=(self.q_norm.for_kernel(), self.k_norm.for_kernel())))
        gates = jax.nn.sigmoid(pairs[:, :, 1::2].astype(jnp.float32))
        gated = stored((stored(mixed) * gates).astype(projected.dtype))
        return gated.reshape(*projected.shape[:-1], -1), cache


class DeltaNet(GatedDeltaNet):
    def __init__(self, config: Qwen35Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        sizes = config.recurrent
        super().__init__(width, sizes, config.norm_eps, dtype, rngs)
        self.qkv = Linear(width, self.convolution.parts, dtype, rngs, split="column")
        self.gate = Linear(width, [sizes.values], dtype, rngs, split="column")
        self.scalars = Linear(width, [sizes.scalars] * 2, dtype, rngs, split="column", quantization="int8")

    @property
    def projections(self) -> Sequence[Linear]:
        return self.qkv, self.gate, self.scalars

    def columns(self, projected: Sequence[Hidden]) -> Sequence[Columns]:
        channels, gate, scalars = projected
        return Columns(channels), Columns(gate), Columns(scalars), Columns(scalars, scalars.shape[-1] // 2)


def without_mrope(settings: Json) -> Json:
    """A text has one position on all three axes of mRoPE, which is then a plain RoPE. Its encoder knows the rest."""
    ropes = {
        name: {key: value for key, value in setting(settings, name, dict, {}).items() if key not in _MROPE}
        for name in ("rope_parameters", "rope_scaling")
    }
    return {**settings, **ropes}


def hybrid_fields(settings: Json) -> dict[str, Any]:
    """Keywords for `Qwen35Config`."""
    if settings.get("attn_output_gate") is False:
        raise CheckpointError("attn_output_gate in config.json must be true")
    if settings["hidden_act"] != "silu":
        raise CheckpointError(
            f"the activation {settings['hidden_act']!r:.40} in config.json is not supported, only silu"
        )
    keys = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    return common_fields(without_mrope(settings), partial_rope=True) | {
        "zero_centered_norms": True,
        "attention_bias": setting(settings, "attention_bias", bool, False),
        "layer_types": layer_types(settings, (FULL, RECURRENT)),
        "recurrent": RecurrentSizes(*(setting(settings, f"linear_{key}", int) for key in keys)),
    }


class Qwen35(Transformer):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    weight_map = WeightMap(
        STANDARD_WEIGHTS.with_block(_MIXER).block,
        roots=(USUAL_ROOT, Root("model.language_model", "lm_head")),
        ignored=("model.visual.", PREFIX),
    )
    media_encoders = (QwenVision,)
    presets: ClassVar[Mapping[str, Json]] = {
        "qwen3.5-9b": {"model_type": "qwen3_5_text"} | PUBLISHED | sizes(32, 4096, 12_288, 16, 4)
    }

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        if "text_config" not in raw:
            return raw
        tied = setting(raw, "tie_word_embeddings", bool, False)
        text = setting(raw, "text_config", dict)
        return text | {"model_type": f"{raw['model_type']}_text", "tie_word_embeddings": tied}

    @classmethod
    def read_config(cls, settings: Json) -> Qwen35Config:
        return Qwen35Config(**hybrid_fields(settings))

    @classmethod
    def create_block(cls, config: Qwen35Config, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Layer:
        norm = config.create_norm(dtype)
        mlp = cls.create_mlp(config, index, dtype, rngs)
        if config.layer_types[index] == FULL:
            return Block(norm, GatedAttention(config, dtype, rngs), mlp)
        return RecurrentBlock(norm, cls.create_mixer(config, dtype, rngs), mlp)

    @classmethod
    def mtp_plan(cls, config: Qwen35Config) -> MtpPlan:
        layers = dataclasses.replace(config, num_layers=1, layer_types=(FULL,), windows=(), sinks=0)
        return MtpPlan(layers, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")

    @classmethod
    def create_mixer(cls, config: Qwen35Config, dtype: DTypeLike, rngs: nnx.Rngs) -> GatedDeltaNet:
        return DeltaNet(config, dtype, rngs)

    @classmethod
    def create_mlp(cls, config: Any, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> FeedForward:
        return MLP(config, dtype, rngs)
