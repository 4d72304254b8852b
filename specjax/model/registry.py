"""The model families, by the `model_type` in config.json. Each is imported when it is first asked for."""

import functools
import pkgutil
from importlib import metadata

from flax import nnx
from jax.typing import DTypeLike

from specjax.errors import CheckpointError, ConfigError, brief
from specjax.model.config import ModelConfig
from specjax.model.transformer import Transformer
from specjax.model.weight_map import WeightMap

_FAMILIES: dict[str, str | type[Transformer]] = {
    "bart": "specjax.model.families.bart:Bart",
    "chatglm": "specjax.model.families.chatglm:ChatGlm",
    "gemma3": "specjax.model.families.gemma3:Gemma3",
    "gemma3_text": "specjax.model.families.gemma3:Gemma3",
    "gemma4": "specjax.model.families.gemma4:Gemma4",
    "gemma4_text": "specjax.model.families.gemma4:Gemma4",
    "gemma4_unified": "specjax.model.families.gemma4:Gemma4",
    "gemma4_unified_text": "specjax.model.families.gemma4:Gemma4",
    "glm": "specjax.model.families.glm4:Glm4",
    "glm4": "specjax.model.families.glm4:Glm4",
    "gpt_oss": "specjax.model.families.gpt_oss:GptOss",
    "granite": "specjax.model.families.granite:Granite",
    "granitemoe": "specjax.model.families.granitemoe:GraniteMoe",
    "idefics3": "specjax.model.families.idefics3:Idefics3",
    "llama": "specjax.model.families.llama:Llama",
    "mamba2": "specjax.model.families.mamba2:Mamba2",
    "mistral": "specjax.model.families.mistral:Mistral",
    "mixtral": "specjax.model.families.mixtral:Mixtral",
    "nemotron_h": "specjax.model.families.nemotron_h:NemotronH",
    "phi3": "specjax.model.families.phi3:Phi3",
    "qwen2": "specjax.model.families.qwen2:Qwen2",
    "qwen2_audio": "specjax.model.families.qwen2_audio:Qwen2Audio",
    "qwen3": "specjax.model.families.qwen3:Qwen3",
    "qwen3_5": "specjax.model.families.qwen3_5:Qwen35",
    "qwen3_5_moe": "specjax.model.families.qwen3_5_moe:Qwen35Moe",
    "qwen3_5_moe_text": "specjax.model.families.qwen3_5_moe:Qwen35Moe",
    "qwen3_5_text": "specjax.model.families.qwen3_5:Qwen35",
    "qwen3_moe": "specjax.model.families.qwen3_moe:Qwen3Moe",
    "qwen3_next": "specjax.model.families.qwen3_next:Qwen3Next",
    "qwen3_vl": "specjax.model.families.qwen3_vl:Qwen3VL",
    "smollm3": "specjax.model.families.smollm3:SmolLM3",
    "smolvlm": "specjax.model.families.idefics3:Idefics3",
    "t5": "specjax.model.families.t5:T5",
    "whisper": "specjax.model.families.whisper:Whisper",
}
_ENTRY_POINTS = "specjax.models"


def register_model(model_type: str, family: type[Transformer]) -> None:
    """Load checkpoints of this `model_type` as `family` from now on, in place of any family that has that name."""
    _FAMILIES[model_type] = _checked(model_type, family)


def model_types() -> list[str]:
    return sorted({*_FAMILIES, *_installed()})


def family_of(model_type: object) -> type[Transformer]:
    family = (_FAMILIES.get(model_type) or _installed().get(model_type)) if isinstance(model_type, str) else None
    if family is None:
        known = ", ".join(model_types())
        raise CheckpointError(f"model_type {model_type!r:.60} in config.json is not supported, only {known}")
    if not isinstance(family, str):
        return family
    try:
        return _checked(model_type, pkgutil.resolve_name(family))
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"Cannot import {family} for the model_type {model_type!r}: {brief(error)}") from error


def weight_map_of(config: ModelConfig) -> WeightMap:
    return family_of(config.model_type).weights_of(config)


def abstract_model(config: ModelConfig, dtype: DTypeLike) -> Transformer:
    """A model with shapes in place of its weights."""
    family = family_of(config.model_type)
    return nnx.eval_shape(lambda: family(config, dtype=dtype, rngs=nnx.Rngs(0)))


@functools.cache
def _installed() -> dict[str, str]:
    """The families that other packages offer, which is how the commands learn of them."""
    return {point.name: point.value for point in metadata.entry_points(group=_ENTRY_POINTS)}


def _checked(model_type: object, family: object) -> type[Transformer]:
    if not (isinstance(family, type) and issubclass(family, Transformer)):
        raise ConfigError(f"The family for {model_type!r} must be a subclass of Transformer, not {family!r:.60}")
    return family
