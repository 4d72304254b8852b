"""SmolLM3: a Llama in which some layers have no RoPE."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from specjax.checkpoint.settings import Json
from specjax.errors import CheckpointError
from specjax.model.families.llama import Llama, LlamaConfig, llama_biases
from specjax.model.layers.rope import RopeConfig
from specjax.model.loading.common_settings import common_fields, windows_by_layer
from specjax.model.presets import sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolLM3Config(LlamaConfig):
    rotating_layers: tuple[bool, ...]

    def rope_of(self, layer: int) -> RopeConfig:
        return self.rope if self.rotating_layers[layer] else RopeConfig(fraction=0)


class SmolLM3(Llama):
    architectures = ("SmolLM3ForCausalLM",)
    presets: ClassVar[Mapping[str, Json]] = {
        "smollm3-3b": {"max_position_embeddings": 65_536, "rope_theta": 5e6} | sizes(36, 2048, 11_008, 16, 4)
    }

    @classmethod
    def read_config(cls, settings: Json) -> SmolLM3Config:
        rotating = settings["no_rope_layers"]  # despite its name, 1 is a layer that has RoPE
        if len(rotating) < settings["num_hidden_layers"]:
            raise CheckpointError("no_rope_layers in config.json must have an entry for each layer")
        return SmolLM3Config(
            **common_fields(settings),
            **llama_biases(settings),
            windows=windows_by_layer(settings),
            rotating_layers=tuple(map(bool, rotating)),
        )
