"""The layers and settings of the first ChatGLM-6B. Its family is in `chatglm.py`, as later ones share its type."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache, CacheSpec
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError, ConfigError
from specjax.kernels.alone import activated
from specjax.kernels.invariant import stored
from specjax.model.config import ModelConfig
from specjax.model.encoder_decoder import checked_token
from specjax.model.infilling import Infilling
from specjax.model.layers.block import Hidden, Layer
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.norm import LayerNorm
from specjax.model.layers.rope import RopeConfig, Rotation, TwoPositionScaling
from specjax.model.weight_map import Root, WeightMap
from specjax.paged_attention.heads import Heads

_ALPHA = math.sqrt(2 * 28)  # the publisher's code takes 28 layers here, whatever config.json says
_DEFAULT_TOKENS = {"bos_token_id": 150_004, "gmask_token_id": 150_001, "mask_token_id": 150_000}

WEIGHTS = WeightMap(
    {
        "norm": ("input_layernorm",),
        "qkv": ("attention.query_key_value",),
        "out": ("attention.dense",),
        "mlp_norm": ("post_attention_layernorm",),
        "up": ("mlp.dense_h_to_4h",),
        "down": ("mlp.dense_4h_to_h",),
    },
    roots=(Root("transformer", "lm_head", "word_embeddings", "final_layernorm"),),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatGlm6BConfig(ModelConfig):
    special_tokens: Infilling

    @property
    def infilling(self) -> Infilling:
        return self.special_tokens

    def create_norm(self, dtype: DTypeLike, width: int | None = None) -> Any:
        return LayerNorm(width or self.hidden_size, self.norm_eps, dtype)

    def _check_windows(self) -> None:
        if any(self.windows):
            raise ConfigError("The first ChatGLM-6B takes no sliding window")
        super()._check_windows()


def is_first_form(settings: Json) -> bool:
    return "position_encoding_2d" in settings or "inner_hidden_size" in settings


def read_config(settings: Json) -> ChatGlm6BConfig:
    if not setting(settings, "position_encoding_2d", bool, True):
        raise CheckpointError("position_encoding_2d in config.json is supported only as true")
    width = setting(settings, "hidden_size", int)
    heads = setting(settings, "num_attention_heads", int)
    if width % (4 * heads):
        raise CheckpointError(f"config.json has {heads} heads for a width of {width}; each needs a multiple of 4")
    vocab_size = setting(settings, "vocab_size", int, 150_528)
    tokens = (checked_token(key, settings.get(key, default), vocab_size) for key, default in _DEFAULT_TOKENS.items())
    return ChatGlm6BConfig(
        model_type=settings["model_type"],
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=setting(settings, "inner_hidden_size", int, 16_384),
        num_layers=setting(settings, "num_hidden_layers", int),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=width // heads,
        max_positions=setting(settings, "max_sequence_length", int, 2048),
        norm_eps=setting(settings, "layernorm_epsilon", float, 1e-5),
        rope=RopeConfig(scaling=TwoPositionScaling()),
        special_tokens=Infilling(*tokens),
    )


class ChatGlm6BBlock(Layer):
    """Each half adds its result to its normed input, scaled up as in DeepNorm."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        self.head_dim = config.head_dim
        self.norm = config.create_norm(dtype)
        # Each head's query, key and value lie together.
        heads = Part("heads", config.num_heads, 3 * config.head_dim)
        self.qkv = Linear(width, [heads], dtype, rngs, split="column", bias=True)
        self.out = Linear(width, width, dtype, rngs, split="row", bias=True)
        self.mlp_norm = config.create_norm(dtype)
        channels = Part("MLP channels", config.intermediate_size)
        self.up = Linear(width, [channels], dtype, rngs, split="column", bias=True)
        self.down = Linear(channels.size, width, dtype, rngs, split="row", bias=True)

    @property
    def heads(self) -> int:
        """On this device."""
        return self.qkv.spec.parts[0].count

    def cache_spec(self, dtype: DTypeLike) -> CacheSpec:
        return CacheSpec(self.heads, self.head_dim, np.dtype(dtype))

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        backend = cache.backend
        with jax.named_scope("attention"):
            x = self.norm(x)
            fused = self._in_order(self.qkv(x, backend))
            mixed, cache = cache.attend(layer, Heads.of(fused, rotation.cos, rotation.sin, self.heads, None))
            x = self.out(mixed.reshape(*x.shape[:-1], -1), backend, residual=self._scaled(x))
        with jax.named_scope("mlp"):
            x = self.mlp_norm(x)
            return self.down(activated("gelu_tanh", self.up(x, backend)), backend, residual=self._scaled(x)), cache

    def _scaled(self, x: Hidden) -> Hidden:
        return stored((x.astype(jnp.float32) * _ALPHA).astype(x.dtype))

    def _in_order(self, projected: Float[Array, "B Q N"]) -> Float[Array, "B Q 3*H D"]:
        """Each half of a head rotates by itself. With its middle quarters swapped, it pairs as the cache expects."""
        batch = projected.shape[:-1]
        queries, keys, values = jnp.unstack(projected.reshape(*batch, self.heads, 3, 2, 2, -1), axis=-4)
        fused = jnp.concatenate([queries.swapaxes(-3, -2), keys.swapaxes(-3, -2), values], axis=-4)
        return fused.reshape(*batch, -1, self.head_dim)
