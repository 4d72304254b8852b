"""Between the RoPE settings of a config.json and a `RopeConfig`."""

import dataclasses
import math
from typing import Any

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.layers.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    RopeConfig,
    YarnScaling,
)

_ORIGINAL = "original_max_position_embeddings"
_FRACTION = "partial_rotary_factor"
_COMMON_KEYS = {"rope_theta", "rope_type", "type", _ORIGINAL}
_ZERO_IS_UNSET = {"mscale", "mscale_all_dim", "beta_fast", "beta_slow"}
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "truncate", *_ZERO_IS_UNSET},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
    "proportional": {"factor", _FRACTION},
}
_FIXED = {"rope_interleaved": False, _FRACTION: 1}


def rope_from_json(raw: Json, max_positions: int, *, partial: bool = False) -> RopeConfig:
    """Without `partial`, a file that rotates only part of each head is refused, unless its RoPE is proportional."""
    nested = setting(raw, "rope_parameters", dict, {})
    if not partial or "proportional" in (_kind(nested), _kind(setting(raw, "rope_scaling", dict, {}))):
        return _whole_rope(raw, max_positions)
    whole = {**raw, _FRACTION: None, "rope_parameters": nested | {_FRACTION: None}}
    return dataclasses.replace(_whole_rope(whole, max_positions), fraction=_fraction(nested, raw))


def _fraction(rope: Json, raw: Json) -> float:
    fraction = setting(rope, _FRACTION, float, setting(raw, _FRACTION, float, 1.0))
    if fraction > 1:
        raise CheckpointError(f"{_FRACTION} in config.json must be at most 1, not {fraction}")
    return fraction


def _whole_rope(raw: Json, max_positions: int) -> RopeConfig:
    """transformers 4 writes `rope_theta` beside `rope_scaling`, and transformers 5 nests all in `rope_parameters`."""
    nested, scaling = setting(raw, "rope_parameters", dict, {}), setting(raw, "rope_scaling", dict, {})
    rope = nested | scaling
    kind = _kind(scaling) or _kind(nested) or "default"
    if not isinstance(kind, str) or kind not in _KEYS:
        raise CheckpointError(f"the RoPE type {kind!r} is not supported, only {', '.join(_KEYS)}")
    for key, value in [*rope.items(), *((key, raw.get(key)) for key in _FIXED)]:
        if key not in _COMMON_KEYS | _KEYS[kind] and value not in (None, _FIXED.get(key)):
            raise CheckpointError(f"the RoPE setting {key!r} in config.json is not supported")

    theta = setting(rope, "rope_theta", float, setting(raw, "rope_theta", float, 10_000.0))
    original = setting(raw, _ORIGINAL, int, setting(rope, _ORIGINAL, int, max_positions))
    match kind:
        case "linear":
            return RopeConfig(theta, LinearScaling(setting(rope, "factor", float)))
        case "llama3":
            low, high = setting(rope, "low_freq_factor", float), setting(rope, "high_freq_factor", float)
            if high <= low:
                raise CheckpointError(f"high_freq_factor ({high}) in config.json must exceed low_freq_factor ({low})")
            return RopeConfig(theta, Llama3Scaling(setting(rope, "factor", float), low, high, original))
        case "yarn":
            return _yarn(rope, theta, original, max_positions)
        case "longrope":
            return _longrope(rope, theta, original, max_positions)
        case "proportional":
            return RopeConfig(theta, ProportionalScaling(_fraction(rope, raw), setting(rope, "factor", float, 1.0)))
    return RopeConfig(theta)


def _kind(rope: Json) -> Any:
    return rope.get("rope_type") or rope.get("type")


def _yarn(rope: Json, theta: float, original: int, max_positions: int) -> RopeConfig:
    rope = {key: value for key, value in rope.items() if value != 0 or key not in _ZERO_IS_UNSET}
    factor = setting(rope, "factor", float, max_positions / original if max_positions > original else None)
    fast, slow = setting(rope, "beta_fast", float, 32.0), setting(rope, "beta_slow", float, 1.0)
    if factor < 1:
        raise CheckpointError(f"YaRN's factor in config.json must be at least 1, not {factor}")
    if fast < slow:
        raise CheckpointError(f"beta_fast ({fast}) in config.json must be at least beta_slow ({slow})")
    if theta <= 1:
        raise CheckpointError(f"YaRN needs a rope_theta above 1, and config.json has {theta}")

    growth = 0.1 * math.log(factor)
    mscale, all_dim = setting(rope, "mscale", float, 0.0), setting(rope, "mscale_all_dim", float, 0.0)
    suggested = (1 + mscale * growth) / (1 + all_dim * growth) if mscale and all_dim else 1 + growth
    scaling = YarnScaling(factor, original, fast, slow, setting(rope, "truncate", bool, True))
    return RopeConfig(theta, scaling, setting(rope, "attention_factor", float, suggested))


def _longrope(rope: Json, theta: float, original: int, max_positions: int) -> RopeConfig:
    def factors(key: str) -> tuple[float, ...]:
        if not isinstance(rope.get(key), list):
            raise CheckpointError(f"{key} in config.json must be a list of numbers")
        return tuple(setting({key: factor}, key, float) for factor in rope[key])

    scaling = LongRopeScaling(factors("short_factor"), factors("long_factor"), original, max_positions)
    factor = setting(rope, "factor", float, max_positions / original)
    suggested = math.sqrt(1 + math.log(factor, original)) if min(factor, original) > 1 else 1.0
    return RopeConfig(theta, scaling, setting(rope, "attention_factor", float, suggested))


def rope_to_json(rope: RopeConfig) -> dict[str, Any]:
    """In the spelling of transformers 4, which later releases read too."""
    scaling: dict[str, Any] | None = None
    match rope.scaling:
        case LinearScaling(factor):
            scaling = {"rope_type": "linear", "factor": factor}
        case Llama3Scaling(factor, low, high, original):
            scaling = {"rope_type": "llama3", "factor": factor, _ORIGINAL: original}
            scaling |= {"low_freq_factor": low, "high_freq_factor": high}
        case YarnScaling(factor, original, fast, slow, truncate):
            scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original, "truncate": truncate}
            scaling |= {"beta_fast": fast, "beta_slow": slow, "attention_factor": rope.attention_factor}
        case LongRopeScaling(short, long, original):
            scaling = {"rope_type": "longrope", "short_factor": list(short), "long_factor": list(long)}
            scaling |= {_ORIGINAL: original, "attention_factor": rope.attention_factor}
        case ProportionalScaling(share, factor):
            scaling = {"rope_type": "proportional", _FRACTION: share, "factor": factor}
    return {"rope_theta": rope.theta} | ({"rope_scaling": scaling} if scaling else {})
