"""The dense Qwen3: a Llama with a norm on each head's queries and keys. Its later layers may have a window."""

from collections.abc import Mapping
from typing import ClassVar

from specjax.checkpoint.settings import Json, setting
from specjax.model.families.llama import Llama, LlamaConfig
from specjax.model.loading.common_settings import common_fields, windows_by_layer
from specjax.model.presets import sizes


class Qwen3(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM", "EagleQwen3ForCausalLM")
    presets: ClassVar[Mapping[str, Json]] = {
        "qwen3-8b": {"max_position_embeddings": 40_960, "rope_theta": 1e6} | sizes(36, 4096, 12_288, 32, 8)
    }

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        bias = setting(settings, "attention_bias", bool, False)
        windows = windows_by_layer(settings)
        return LlamaConfig(**common_fields(settings), windows=windows, qkv_bias=bias, out_bias=bias, qk_norm=True)
