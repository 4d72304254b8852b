"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values. Its later layers may have a window."""

from collections.abc import Mapping
from typing import ClassVar

from specjax.checkpoint.settings import Json
from specjax.model.families.llama import Llama, LlamaConfig
from specjax.model.loading.common_settings import common_fields, windows_by_layer
from specjax.model.presets import sizes


class Qwen2(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM", "EagleQwen2ForCausalLM")
    presets: ClassVar[Mapping[str, Json]] = {
        "qwen2.5-7b": {"vocab_size": 152_064, "rope_theta": 1e6} | sizes(28, 3584, 18_944, 28, 4)
    }

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        return LlamaConfig(**common_fields(settings), windows=windows_by_layer(settings), qkv_bias=True)
