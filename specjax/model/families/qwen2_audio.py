"""Qwen2-Audio: a Qwen2 that hears through Whisper's encoder."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.checkpoint.settings import Json, setting
from specjax.checkpoint.tensor import Tensor
from specjax.errors import RequestError
from specjax.model.encoders import speech
from specjax.model.encoders.encoder import EncoderPass, Inputs, Piece
from specjax.model.encoders.media_encoder import FEATURE, MediaEncoder, Prepared, prefix_in, section_of, token_id
from specjax.model.families.llama import LlamaConfig
from specjax.model.families.qwen2 import Qwen2
from specjax.model.layers.linear import Linear
from specjax.model.weight_map import STANDARD_WEIGHTS, USUAL_ROOT, Names, Root, WeightMap, in_full, with_zero_biases

_AUDIO = {
    "num_mel_bins": 128,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "d_model": 1280,
    "activation_function": "gelu",
    "max_source_positions": 1500,
}
_TEXT = {"hidden_size": 4096, "num_hidden_layers": 32}  # the published config leaves these to transformers


class PooledSpeech(MediaEncoder):
    modality = "audio"
    section = "audio_config"
    processor_class = "WhisperFeatureExtractor"

    def __init__(self, raw: Json, processor: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        settings = section_of(raw, self.section, _AUDIO)
        config = speech.stack_config(settings, "encoder")
        super().__init__(config, dtype, rngs)
        self.shape = speech.audio_shape(settings)
        speech.check_extractor(processor, self.shape)
        self.placeholder = token_id(raw, "audio_token", 151_646)
        self.feature_width = setting(section_of(raw, "text_config", _TEXT), "hidden_size", int)
        self.stem = speech.SpeechStem(self.shape, config.width, dtype)
        self.encoder_norm = config.create_norm(dtype)
        self.projection = Linear(config.width, self.feature_width, dtype, rngs, split="replicated", bias=True)

    def names(self, tensors: Collection[str]) -> Names:
        root = prefix_in(tensors, "audio_tower.", "model.audio_tower.").removesuffix("audio_tower.")
        projection = in_full({"projection": ("multi_modal_projector.linear",)}, "", root)
        return speech.speech_names(f"{root}audio_tower.", len(self.encoder_layers)) | projection

    def completed(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return with_zero_biases(tensors, speech.key_biases(dict(self.names(tensors))))

    def prepare(self, processor: Any, decoded: Any) -> Prepared:
        length = -(-len(decoded) // (2 * processor.hop_length))
        if length < 2:
            raise RequestError("The recording is too short to give one feature")
        piece = Piece({"mel": speech.spectrogram(processor, decoded), "length": np.int32(length)}, length // 2)
        return Prepared([piece], [[FEATURE] * piece.count])

    def begin(self, inputs: Inputs) -> EncoderPass:
        return EncoderPass(self.stem(inputs["mel"]), inputs["length"])

    def end(self, state: EncoderPass, tapped: Sequence[Float[Array, "1 S W"]]) -> Float[Array, "N F"]:
        x = state.x[0]
        return self.projection(self.encoder_norm((x[:-1:2] + x[1::2]) / 2), "xla")

    def blank_inputs(self) -> list[Inputs]:
        return [{"mel": np.zeros(self.shape, np.float32), "length": np.int32(2)}]


class Qwen2Audio(Qwen2):
    architectures = ("Qwen2AudioForConditionalGeneration",)
    weight_map = WeightMap(
        STANDARD_WEIGHTS.block,
        roots=(
            USUAL_ROOT,
            Root("language_model.model", "language_model.lm_head"),
            Root("model.language_model", "lm_head"),
        ),
        ignored=("audio_tower.", "multi_modal_projector.", "model.audio_tower.", "model.multi_modal_projector."),
    )
    presets = {}  # noqa: RUF012
    media_encoders = (PooledSpeech,)

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        text = {key: value for key, value in setting(raw, "text_config", dict).items() if key != "architectures"}
        return _TEXT | text | {"model_type": "qwen2"}

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        return dataclasses.replace(super().read_config(settings), model_type="qwen2_audio")
