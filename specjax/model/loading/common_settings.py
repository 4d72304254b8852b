"""The keys of config.json that most families read alike."""

from typing import Any

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.activations import Activation
from specjax.model.layers.rope import LongRopeScaling, RopeConfig, YarnScaling
from specjax.model.loading.rope_config import rope_from_json

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_MOST_POSITIONS = 2**31 - 1  # they are int32


def common_fields(settings: Json, *, partial_rope: bool = False) -> dict[str, Any]:
    """Keywords for `ModelConfig`, but for its windows. Only a family with `partial_rope` may rotate part of a head."""
    if settings.get("dual_chunk_attention_config"):
        raise CheckpointError("dual_chunk_attention_config in config.json is not supported")
    hidden_size = setting(settings, "hidden_size", int)
    heads = setting(settings, "num_attention_heads", int)
    max_positions = setting(settings, "max_position_embeddings", int, 2048)
    rope = rope_from_json(settings, max_positions, partial=partial_rope)
    return {
        "model_type": settings["model_type"],
        "vocab_size": setting(settings, "vocab_size", int),
        "hidden_size": hidden_size,
        "intermediate_size": setting(settings, "intermediate_size", int),
        "num_layers": setting(settings, "num_hidden_layers", int),
        "num_heads": heads,
        "num_kv_heads": setting(settings, "num_key_value_heads", int, heads),
        "head_dim": setting(settings, "head_dim", int, hidden_size // heads),
        "max_positions": _context(settings, rope, max_positions),
        "norm_eps": setting(settings, "rms_norm_eps", float, 1e-6),
        "activation": _activation(settings),
        "rope": rope,
        "tie_embeddings": setting(settings, "tie_word_embeddings", bool, False),
    }


def layer_types(settings: Json, known: tuple[str, ...]) -> tuple[str, ...]:
    kinds = settings.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
        raise CheckpointError(f"layer_types may list only {' and '.join(map(repr, known))}, not {kinds!r:.80}")
    if len(kinds) != settings["num_hidden_layers"]:
        raise CheckpointError(f"layer_types lists {len(kinds)} layers, and there are {settings['num_hidden_layers']}")
    return tuple(kinds)


def windows_by_layer(settings: Json) -> tuple[int | None, ...]:
    """`ModelConfig.windows`, for a family in which `layer_types` says which layers slide."""
    kinds = layer_types(settings, (FULL, SLIDING))
    if SLIDING not in kinds:
        return ()
    if settings.get("sliding_window") is None:
        raise CheckpointError("layer_types in config.json does not fit its model_type and its sliding_window")
    window = setting(settings, "sliding_window", int)
    return tuple(window if kind == SLIDING else None for kind in kinds)


def window_in_every_layer(settings: Json) -> tuple[int | None, ...]:
    """For a family in which all layers slide, or none does."""
    kind = FULL if settings.get("sliding_window") is None else SLIDING
    kinds = [kind] * setting(settings, "num_hidden_layers", int)
    if (settings.get("layer_types") or kinds) != kinds:
        raise CheckpointError("layer_types in config.json does not fit its model_type and its sliding_window")
    return windows_by_layer({**settings, "layer_types": kinds})


def refuse_windows(settings: Json) -> None:
    """For a family that has none. Other programs would disagree on what such a file means."""
    window = settings.get("sliding_window")
    if window is not None and settings.get("use_sliding_window", True):
        raise CheckpointError(f"config.json has a sliding_window ({window!r:.20}), which its model_type cannot have")
    window_in_every_layer({**settings, "sliding_window": None})


def _activation(settings: Json) -> Activation:
    name = settings.get("hidden_act") or "silu"
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise CheckpointError(
            f"the activation {name!r:.40} in config.json is not supported, only {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def _context(settings: Json, rope: RopeConfig, stated: int) -> int:
    """Qwen's recipe for YaRN and Vicuna's 16K models state the limit that they had before RoPE was scaled."""
    match rope.scaling:
        case LongRopeScaling(original_max_positions=original):
            return min(stated, original)
        case YarnScaling(factor, original):
            return max(stated, round(min(factor * original, _MOST_POSITIONS)))
    return max(stated, setting(settings, "max_sequence_length", int, 1))
