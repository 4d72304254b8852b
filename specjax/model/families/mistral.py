"""Mistral: a Llama with no biases, in which every layer may have a sliding window."""

from collections.abc import Mapping
from typing import ClassVar

from specjax.checkpoint.settings import Json
from specjax.model.families.llama import Llama, LlamaConfig
from specjax.model.loading.common_settings import common_fields, window_in_every_layer
from specjax.model.presets import sizes

_V0_3 = {"vocab_size": 32_768, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-5, "rope_theta": 1e6}


class Mistral(Llama):
    architectures = ("MistralForCausalLM", "MedusaModelMistral", "EagleMistralForCausalLM")
    presets: ClassVar[Mapping[str, Json]] = {
        "mistral-7b": _V0_3 | sizes(32, 4096, 14_336, 32, 8) | {"sliding_window": None}
    }

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        return LlamaConfig(**common_fields(settings), windows=window_in_every_layer(settings))
