"""Phi-3, Phi-3.5 and Phi-4: a Llama whose checkpoints have their projections fused already, often with LongRoPE."""

from collections.abc import Mapping
from typing import ClassVar

from specjax.checkpoint.settings import Json, setting
from specjax.model.families.llama import Llama, LlamaConfig
from specjax.model.loading.common_settings import common_fields, window_in_every_layer
from specjax.model.presets import sizes
from specjax.model.weight_map import STANDARD_WEIGHTS

_OLD_NAMES_OF_LONGROPE = ("su", "yarn")
_PHI_4 = {"vocab_size": 100_352, "max_position_embeddings": 16_384, "rope_theta": 250_000.0}


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM",)
    weight_map = STANDARD_WEIGHTS.with_block(
        {"attention.qkv": ("self_attn.qkv_proj",), "mlp.gate_up": ("mlp.gate_up_proj",)}
    )
    presets: ClassVar[Mapping[str, Json]] = {
        "phi-3-mini": sizes(32, 3072, 8192, 32, 32) | {"sliding_window": 2047},
        "phi-4": _PHI_4 | sizes(40, 5120, 17_920, 40, 10),
    }

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        settings = dict(settings)
        for key in ("rope_scaling", "rope_parameters"):
            rope = setting(settings, key, dict, {})
            if (rope.get("rope_type") or rope.get("type")) in _OLD_NAMES_OF_LONGROPE:
                settings[key] = rope | {"rope_type": "longrope"}
        if setting(settings, "sliding_window", int, 1) >= setting(settings, "max_position_embeddings", int):
            settings["sliding_window"] = None  # the long models state one that no text can reach
        return LlamaConfig(**common_fields(settings, partial_rope=True), windows=window_in_every_layer(settings))
