"""Qwen3-VL, dense: a Qwen3 with three positions for an image's features, which also join its first layers."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specjax.cache.spec import Cache, LayerSpec
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import stored
from specjax.model.adapters.prompt_vectors import deep_features
from specjax.model.encoders.qwen_vision import QwenVision
from specjax.model.families.llama import LlamaConfig
from specjax.model.families.qwen3 import Qwen3
from specjax.model.families.qwen3_5 import without_mrope
from specjax.model.layers.block import Hidden, Layer
from specjax.model.layers.rope import Rotation
from specjax.model.presets import sizes
from specjax.model.weight_map import STANDARD_WEIGHTS, USUAL_ROOT, Root, WeightMap
from specjax.pytree import rebuilt

_TEXT = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}  # where its defaults are not Qwen3's
_8B = {"max_position_embeddings": 262_144, "rope_theta": 5e6} | sizes(36, 4096, 12_288, 32, 8)


class DeepstackVision(QwenVision):
    usual_placeholder = 151_655
    usual_sections = (24, 20, 20)

    def taps(self, settings: Json) -> tuple[int, ...]:
        taps = settings.get("deepstack_visual_indexes", [8, 16, 24])
        if not isinstance(taps, list) or taps != [layer for layer in range(settings["depth"]) if layer in taps]:
            raise CheckpointError(
                f"deepstack_visual_indexes must list layers of the encoder in order, not {taps!r:.60}"
            )
        return tuple(taps)


class _WithFeatures(Layer):
    def __init__(self, layer: Layer, features: Hidden) -> None:
        self.layer = layer
        self.features = nnx.data(features)

    def cache_spec(self, dtype: DTypeLike) -> LayerSpec:
        return self.layer.cache_spec(dtype)

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        x, cache = self.layer(x, rotation, cache, layer)
        return stored(x + self.features), cache


class Qwen3VL(Qwen3):
    architectures = ("Qwen3VLForConditionalGeneration",)
    weight_map = WeightMap(
        STANDARD_WEIGHTS.block, roots=(USUAL_ROOT, Root("model.language_model", "lm_head")), ignored=("model.visual.",)
    )
    presets: ClassVar[Mapping[str, Json]] = {
        "qwen3-vl-8b": {"text_config": _8B, "vision_config": {"out_hidden_size": 4096}, "image_token_id": 151_655}
    }
    media_encoders = (DeepstackVision,)

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        text = setting(raw, "text_config", dict)
        tied = setting(raw, "tie_word_embeddings", bool, False)
        return {**_TEXT, **without_mrope(text), "model_type": "qwen3", "tie_word_embeddings": tied}

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        return dataclasses.replace(super().read_config(settings), model_type="qwen3_vl")

    def for_tokens(self, tokens: Int[Array, "B Q"], embedded: Hidden, backend: Backend) -> Self:
        model = rebuilt(self)
        for index, features in enumerate(deep_features(self, tokens)[: len(self.layers)]):
            model.layers[index] = _WithFeatures(model.layers[index], features)
        return model
