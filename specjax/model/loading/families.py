"""The model types that are a Llama with other settings, as transformers defines each."""

import dataclasses
from typing import Any, Literal

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]  # its own, and then those of a model saved with a drafter's head
    defaults: Json = dataclasses.field(default_factory=dict)  # where they are not Llama's
    fixed: Json = dataclasses.field(default_factory=dict)  # Llama's keys that it does not read, as it behaves
    qkv_bias: bool = False
    qk_norm: bool = False
    slides: Literal["never", "always", "by layer"] = "never"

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

    def windows(self, raw: Json, num_layers: int) -> tuple[int | None, ...]:
        """`LlamaConfig.windows`. Qwen's first `max_window_layers` see everything, unless `layer_types` says which."""
        raw = self.completed(raw)
        window = raw.get("sliding_window") if raw.get("use_sliding_window", True) else None
        if window is not None and (type(window) is not int or window < 1):
            raise CheckpointError(f"sliding_window in config.json must be a positive integer or null, not {window!r}")
        if window and self.slides == "never":
            raise CheckpointError(f"config.json has a sliding_window ({window}), which its model_type cannot have")
        full = setting(raw, "max_window_layers", int) if self.slides == "by layer" and raw["max_window_layers"] else 0
        usual = [_SLIDING if window and index >= full else _FULL for index in range(min(num_layers, _MOST_LAYERS))]
        kinds = raw.get("layer_types") or usual
        if not isinstance(kinds, list) or any(kind not in (_FULL, _SLIDING) for kind in kinds):
            raise CheckpointError(f"layer_types may list only {_FULL!r} and {_SLIDING!r}, not {kinds!r:.80}")
        if (self.slides != "by layer" and kinds != usual) or (_SLIDING in kinds and not window):
            raise CheckpointError("layer_types in config.json does not fit its model_type and its sliding_window")
        if _SLIDING not in kinds:
            return ()
        return tuple(window if kind == _SLIDING else None for kind in kinds)


_FULL, _SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 10_000  # so that an absurd count is refused for what it is, and not by running out of memory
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
        slides="always",
    ),
    "qwen2": Family(
        ("Qwen2ForCausalLM", "EagleQwen2ForCausalLM"), defaults=_QWEN, fixed=_NO_BIAS, qkv_bias=True, slides="by layer"
    ),
    "qwen3": Family(
        ("Qwen3ForCausalLM", "EagleQwen3ForCausalLM"),
        defaults=_QWEN | {"head_dim": 128},
        fixed={"mlp_bias": False},
        qk_norm=True,
        slides="by layer",
    ),
}


def family_of(raw: Json) -> Family:
    name = "llama" if raw.get("model_type") is None else raw["model_type"]
    if not isinstance(name, str) or name not in FAMILIES:
        raise CheckpointError(f"model_type {name!r} in config.json is not supported, only {', '.join(FAMILIES)}")
    return FAMILIES[name]
