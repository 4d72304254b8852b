"""The model types that are a Llama with other settings, as transformers defines each."""

import dataclasses
from typing import Any

from specjax.errors import CheckpointError
from specjax.model.checkpoint.settings import Json, setting


@dataclasses.dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]  # its own, and then those of a model saved with a drafter's head
    defaults: Json = dataclasses.field(default_factory=dict)  # where they are not Llama's
    fixed: Json = dataclasses.field(default_factory=dict)  # Llama's keys that it does not read, as it behaves
    qkv_bias: bool = False
    qk_norm: bool = False

    def completed(self, raw: Json) -> Json:
        return {**self.defaults, **raw, **self.fixed}

    def parts(self, raw: Json) -> dict[str, Any]:
        """Which optional weights a layer has, under the names of `LlamaConfig`."""
        raw = self.completed(raw)
        attention_bias = setting(raw, "attention_bias", bool, False)
        return {
            "qkv_bias": self.qkv_bias or attention_bias,
            "out_bias": attention_bias,
            "mlp_bias": setting(raw, "mlp_bias", bool, False),
            "qk_norm": self.qk_norm,
        }


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_NO_BIAS = {"attention_bias": False, "mlp_bias": False}

FAMILIES = {
    "llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM", "MedusaModelLlama", "EagleLlamaForCausalLM")),
    "mistral": Family(
        ("MistralForCausalLM", "MedusaModelMistral", "EagleMistralForCausalLM"),
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
        fixed=_NO_BIAS | {"use_sliding_window": True},
    ),
    "qwen2": Family(("Qwen2ForCausalLM", "EagleQwen2ForCausalLM"), defaults=_QWEN, fixed=_NO_BIAS, qkv_bias=True),
    "qwen3": Family(
        ("Qwen3ForCausalLM", "EagleQwen3ForCausalLM"),
        defaults=_QWEN | {"head_dim": 128},
        fixed={"mlp_bias": False},
        qk_norm=True,
    ),
}


def family_of(raw: Json) -> Family:
    name = "llama" if raw.get("model_type") is None else raw["model_type"]
    if not isinstance(name, str) or name not in FAMILIES:
        raise CheckpointError(f"model_type {name!r} in config.json is not supported, only {', '.join(FAMILIES)}")
    return FAMILIES[name]
