"""Whisper: speech to text, a window of 30 seconds at a time."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specjax.checkpoint.settings import Json, setting
from specjax.model.encoder_decoder import EncoderDecoder, EncoderDecoderConfig, stack_fields
from specjax.model.encoders import speech
from specjax.model.encoders.encoder import EncoderPass, Inputs, layer_names
from specjax.model.layers.block import Hidden
from specjax.model.weight_map import ListedWeights, Root, in_full

DECODER_LAYER = speech.LAYER | {
    "cross_norm": ("encoder_attn_layer_norm",),
    "cross_q": ("encoder_attn.q_proj",),
    "cross_kv": ("encoder_attn.k_proj", "encoder_attn.v_proj"),
    "cross_out": ("encoder_attn.out_proj",),
}
_DECODER = {"positions": ("embed_positions.weight",), "norm": ("layer_norm",)}


class Whisper(EncoderDecoder):
    architectures = ("WhisperForConditionalGeneration",)

    def __init__(self, config: EncoderDecoderConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        assert config.audio_shape is not None
        self.stem = speech.SpeechStem(config.audio_shape, config.hidden_size, dtype)
        self.positions = nnx.Param(jnp.zeros((config.max_positions, config.hidden_size), dtype))

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        sizes = {"hidden_size": "d_model", "num_hidden_layers": "encoder_layers"}
        return {**raw, **{name: setting(raw, own, int) for name, own in sizes.items()}}

    @classmethod
    def read_config(cls, settings: Json) -> EncoderDecoderConfig:
        return EncoderDecoderConfig(
            **stack_fields(
                settings, speech.stack_config(settings, "encoder"), speech.stack_config(settings, "decoder")
            ),
            max_positions=setting(settings, "max_target_positions", int),
            tie_embeddings=setting(settings, "tie_word_embeddings", bool, True),
            audio_shape=speech.audio_shape(settings),
        )

    @classmethod
    def weights_of(cls, config: EncoderDecoderConfig) -> ListedWeights:
        names = speech.speech_names("model.encoder.", config.encoder.num_layers)
        names |= layer_names("layers", "model.decoder.layers", config.num_layers, DECODER_LAYER)
        names |= in_full(_DECODER, "", "model.decoder.")
        root = Root("model.decoder", "proj_out")
        return ListedWeights(listed=names, roots=(root,), prefix="model.", zero_biases=speech.key_biases(names))

    def begin(self, inputs: Inputs) -> EncoderPass:
        x = self.stem(inputs["mel"])
        return EncoderPass(x, jnp.int32(x.shape[1]))

    def placed(self, x: Hidden, positions: Int[Array, "B Q"]) -> Hidden:
        return x + self.positions[...].at[positions].get(mode="clip")
