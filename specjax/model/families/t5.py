"""T5 and Flan-T5. They have no positions, only a bias on each score by the distance between its two tokens."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.encoder_decoder import EncoderDecoder, EncoderDecoderConfig, stack_fields
from specjax.model.encoders.encoder import EncoderPass, Inputs, layer_names
from specjax.model.layers.plain import PlainConfig, activation_named
from specjax.model.parallel.mesh import AXIS
from specjax.model.weight_map import ListedWeights, Names, Root

_LONGEST_CONTEXT = 2**14
_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_SELF = {
    "norm": ("layer.0.layer_norm",),
    "qkv": ("layer.0.SelfAttention.q", "layer.0.SelfAttention.k", "layer.0.SelfAttention.v"),
    "out": ("layer.0.SelfAttention.o",),
}
_CROSS = {
    "cross_norm": ("layer.1.layer_norm",),
    "cross_q": ("layer.1.EncDecAttention.q",),
    "cross_kv": ("layer.1.EncDecAttention.k", "layer.1.EncDecAttention.v"),
    "cross_out": ("layer.1.EncDecAttention.o",),
}
_OTHERS = {
    "encoder_bias": (f"encoder.{_BIAS}",),
    "decoder_bias": (f"decoder.{_BIAS}",),
    "encoder_norm.weight": ("encoder.final_layer_norm.weight",),
    "norm.weight": ("decoder.final_layer_norm.weight",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config(EncoderDecoderConfig):
    """`max_positions` is the length that it was trained for, and is only the default context."""

    buckets: int
    max_distance: int

    @property
    def has_distance_bias(self) -> bool:
        return True

    @property
    def longest_context(self) -> int:
        return max(self.max_positions, _LONGEST_CONTEXT)

    def for_context(self, length: int) -> dict[str, Any]:
        return {"max_positions": length} if length > self.max_positions else {}

    def bucket_of(self, distances: Int[np.ndarray, " n"], buckets: int) -> Int[np.ndarray, " n"]:
        """Half of them are for one distance each, and the rest grow. It rounds as transformers does, in float32."""
        exact = buckets // 2
        logarithms = np.log(np.maximum(distances, 1) / exact).astype(np.float32)
        far = logarithms / np.float32(math.log(self.max_distance / exact)) * np.float32(buckets - exact)
        return np.where(distances < exact, distances, np.minimum(exact + far.astype(int), buckets - 1))


class T5(EncoderDecoder):
    architectures = ("T5ForConditionalGeneration", "T5WithLMHeadModel")
    config: T5Config

    def __init__(self, config: T5Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        self.encoder_bias = nnx.Param(jnp.zeros((config.buckets, config.num_heads), dtype))
        self.decoder_bias = nnx.Param(jnp.zeros((config.buckets, config.num_heads), dtype))

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        """transformers 5 always writes that the head is tied, and keeps the truth in another key."""
        tied = setting(raw, "scale_decoder_outputs", bool, setting(raw, "tie_word_embeddings", bool, True))
        sizes = {"hidden_size": setting(raw, "d_model", int), "num_hidden_layers": setting(raw, "num_layers", int)}
        return {**raw, **sizes, "tie_word_embeddings": tied, "scale_decoder_outputs": tied}

    @classmethod
    def read_config(cls, settings: Json) -> T5Config:
        kind = settings["feed_forward_proj"]
        if kind not in ("relu", "gated-gelu"):
            raise CheckpointError(f"feed_forward_proj in config.json must be relu or gated-gelu, not {kind!r:.40}")
        encoder = PlainConfig(
            width=setting(settings, "d_model", int),
            heads=setting(settings, "num_heads", int),
            head_dim=setting(settings, "d_kv", int),
            mlp_width=setting(settings, "d_ff", int),
            num_layers=setting(settings, "num_layers", int),
            eps=setting(settings, "layer_norm_epsilon", float),
            activation=activation_named("relu" if kind == "relu" else "gelu_new"),
            gated=kind != "relu",
            biases=False,
            scale=1.0,
        )
        decoder = dataclasses.replace(encoder, num_layers=setting(settings, "num_decoder_layers", int))
        buckets = setting(settings, "relative_attention_num_buckets", int)
        max_distance = setting(settings, "relative_attention_max_distance", int)
        if not 4 <= buckets < 2 * max_distance <= 2 * _LONGEST_CONTEXT:
            raise CheckpointError(f"config.json has {buckets} buckets for distances up to {max_distance}")
        tied = settings["scale_decoder_outputs"]
        return T5Config(
            **stack_fields(settings, encoder, decoder),
            max_positions=setting(settings, "n_positions", int, 512),
            tie_embeddings=tied,
            logit_scale=encoder.width**-0.5 if tied else 1.0,
            buckets=buckets,
            max_distance=max_distance,
        )

    @classmethod
    def weights_of(cls, config: T5Config) -> ListedWeights:
        def mlp(index: int) -> Names:
            dense = f"layer.{index}.DenseReluDense"
            up = (f"{dense}.wi_0", f"{dense}.wi_1") if config.decoder.gated else (f"{dense}.wi",)
            return {"mlp.norm": (f"layer.{index}.layer_norm",), "mlp.up": up, "mlp.down": (f"{dense}.wo",)}

        names = layer_names("encoder_layers", "encoder.block", config.encoder.num_layers, {**_SELF, **mlp(1)})
        names |= layer_names("layers", "decoder.block", config.num_layers, {**_SELF, **_CROSS, **mlp(2)})
        return ListedWeights(
            listed=names | _OTHERS,
            roots=(Root("decoder", "lm_head"),),
            ignored=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias",),  # the first T5 has it, unused
            embedding_names=("shared.weight", "encoder.embed_tokens.weight"),
        )

    def begin(self, inputs: Inputs) -> EncoderPass:
        tokens = inputs["tokens"]
        half = self.config.buckets // 2
        ahead = np.arange(1 - len(tokens), len(tokens))
        buckets = half * (ahead > 0) + self.config.bucket_of(np.abs(ahead), half)
        return EncoderPass(self.embed(tokens[None]), inputs["length"], bias=self.encoder_bias[...][buckets].T)

    def distance_bias(self) -> Float[Array, "heads R"]:
        config = self.config
        bias = self.decoder_bias[...][config.bucket_of(np.arange(config.max_distance + 1), config.buckets)].T
        layer: Any = self.layers[0]
        device = 0 if layer.heads == config.num_heads else lax.axis_index(AXIS)
        return bias.reshape(-1, layer.heads, bias.shape[1])[device]
