"""BART. It norms the residual stream after each sublayer, which here is before the next."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.encoder_decoder import EncoderDecoder, EncoderDecoderConfig, stack_fields
from specjax.model.encoders import speech
from specjax.model.encoders.encoder import EncoderPass, Inputs, layer_names
from specjax.model.families.whisper import DECODER_LAYER, Whisper
from specjax.model.layers.block import Hidden
from specjax.model.weight_map import ListedWeights, Names, Root, in_full

_FIRST_POSITION = 2  # the row of the tables
_ENCODER_NORMS = {"mlp.norm": ("self_attn_layer_norm",)}
_DECODER_NORMS = {"cross_norm": ("self_attn_layer_norm",), "mlp.norm": ("encoder_attn_layer_norm",)}


class Bart(EncoderDecoder):
    architectures = ("BartForConditionalGeneration", "BartModel")

    def __init__(self, config: EncoderDecoderConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        shape = _FIRST_POSITION + config.max_positions, config.hidden_size
        self.encoder_positions = nnx.Param(jnp.zeros(shape, dtype))
        self.positions = nnx.Param(jnp.zeros(shape, dtype))

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        return Whisper.text_settings(raw)

    @classmethod
    def read_config(cls, settings: Json) -> EncoderDecoderConfig:
        if not setting(settings, "tie_word_embeddings", bool, True):
            raise CheckpointError("tie_word_embeddings in config.json must be true for BART")
        encoder, decoder = (speech.stack_config(settings, stack, post_norm=True) for stack in ("encoder", "decoder"))
        return EncoderDecoderConfig(
            **stack_fields(settings, encoder, decoder),
            max_positions=setting(settings, "max_position_embeddings", int),
            tie_embeddings=True,
            embedding_scale=decoder.width**0.5 if setting(settings, "scale_embedding", bool, False) else 1.0,
        )

    @classmethod
    def weights_of(cls, config: EncoderDecoderConfig) -> ListedWeights:
        encoder = _stack("encoder_", "model.encoder.", config.encoder.num_layers, speech.LAYER | _ENCODER_NORMS)
        return ListedWeights(
            listed=encoder | _stack("", "model.decoder.", config.num_layers, DECODER_LAYER | _DECODER_NORMS),
            roots=(Root("model.decoder", "lm_head"),),
            ignored=("model.encoder.version", "model.decoder.version"),
            prefix="model.",
            embedding_names=("model.shared.weight", "model.encoder.embed_tokens.weight"),
            unused_biases=("final_logits_bias",),
        )

    def begin(self, inputs: Inputs) -> EncoderPass:
        tokens = inputs["tokens"][None]
        positions = self.encoder_positions[...].at[_FIRST_POSITION + jnp.arange(tokens.size)].get(mode="clip")
        return EncoderPass(self.embed(tokens) + positions, inputs["length"])

    def placed(self, x: Hidden, positions: Int[Array, "B Q"]) -> Hidden:
        return x + self.positions[...].at[_FIRST_POSITION + positions].get(mode="clip")


def _stack(path: str, prefix: str, count: int, layer: Names) -> dict[str, tuple[str, ...]]:
    """The embedding's norm is the first layer's, and each layer's last norm is the next one's first."""
    norms = ["layernorm_embedding", *(f"layers.{index}.final_layer_norm" for index in range(count))]
    places = [*(f"layers.{index}.norm" for index in range(count)), "norm"]
    others: Mapping[str, tuple[str, ...]] = {place: (norm,) for place, norm in zip(places, norms, strict=True)}
    names = layer_names(f"{path}layers", f"{prefix}layers", count, layer)
    return names | in_full({**others, "positions": ("embed_positions.weight",)}, path, prefix)
