"""From config.json, in any of its published spellings, to a `LlamaConfig`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from specjax.errors import CheckpointError, ConfigError
from specjax.model.checkpoint import files, hub
from specjax.model.checkpoint.folder import Checkpoint
from specjax.model.config import LlamaConfig
from specjax.model.rope import LinearScaling, Llama3Scaling, RopeConfig

type Json = Mapping[str, Any]

_ARCHITECTURES = (["LlamaForCausalLM"], ["LLaMAForCausalLM"], ["MedusaModelLlama"], ["EagleLlamaForCausalLM"])
# Settings that change what a network computes, each with the one value that this model implements.
_FIXED = {"model_type": "llama", "hidden_act": "silu", "rope_interleaved": False, "partial_rotary_factor": 1}
_EXPECTED = {int: "a positive integer", float: "a positive number", bool: "true or false", dict: "an object"}


def read_config(checkpoint: Checkpoint) -> LlamaConfig:
    """The configuration of a whole model, which stops at the EOS ids of generation_config.json as well as its own."""
    try:
        raw = _model_json(checkpoint)
        if (architectures := raw.get("architectures")) and architectures not in _ARCHITECTURES:
            raise CheckpointError(f"the architecture {architectures} is not supported, only LlamaForCausalLM")
        config = config_from_json(raw)
        eos = dict.fromkeys(config.eos_token_ids + _eos_token_ids(checkpoint.generation_config))
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.name}: {error}") from None
    return dataclasses.replace(config, eos_token_ids=tuple(eos))


def _model_json(checkpoint: Checkpoint) -> Json:
    """A model saved with its Medusa heads may have their config.json, which only names the model they were put on."""
    raw, base = checkpoint.config, checkpoint.config.get("base_model_name_or_path")
    if "hidden_size" in raw or not isinstance(base, str) or "model.norm.weight" not in checkpoint.tensors:
        return raw
    folder = files.expand(base)
    return files.read_json(folder / files.CONFIG if folder.is_dir() else hub.fetch_config(base))


def config_from_json(raw: Json) -> LlamaConfig:
    """Missing keys get transformers' defaults. `architectures` is not looked at, as each drafter has its own."""
    _refuse_unsupported(raw)
    hidden_size, heads = setting(raw, "hidden_size", int), setting(raw, "num_attention_heads", int)
    max_positions = setting(raw, "max_position_embeddings", int, 2048)
    attention_bias = setting(raw, "attention_bias", bool, False)
    try:
        return LlamaConfig(
            vocab_size=setting(raw, "vocab_size", int),
            hidden_size=hidden_size,
            intermediate_size=setting(raw, "intermediate_size", int),
            num_layers=setting(raw, "num_hidden_layers", int),
            num_heads=heads,
            num_kv_heads=setting(raw, "num_key_value_heads", int, heads),
            head_dim=setting(raw, "head_dim", int, hidden_size // heads),
            # Vicuna's 16K models give the context that their RoPE scaling reaches under a key of their own.
            max_positions=max(max_positions, setting(raw, "max_sequence_length", int, max_positions)),
            norm_eps=setting(raw, "rms_norm_eps", float, 1e-6),
            rope=_rope(raw, max_positions),
            tie_embeddings=setting(raw, "tie_word_embeddings", bool, False),
            qkv_bias=attention_bias,
            out_bias=attention_bias,
            mlp_bias=setting(raw, "mlp_bias", bool, False),
            eos_token_ids=_eos_token_ids(raw),
        )
    except ConfigError as error:
        raise CheckpointError(f"config.json is inconsistent: {error}") from None


def _refuse_unsupported(raw: Json) -> None:
    for key, supported in _FIXED.items():
        if raw.get(key) not in (None, supported):
            raise CheckpointError(f"{key} {raw[key]!r} in config.json is not supported, only {supported!r}")
    if quantization := setting(raw, "quantization_config", dict, {}):
        method = quantization.get("quant_method", "unnamed")
        raise CheckpointError(f"quantization_config ({method}) is not supported; use the model's unquantized release")
    if raw.get("sliding_window") and raw.get("use_sliding_window", True):
        raise CheckpointError("sliding_window in config.json is not supported")


def _rope(raw: Json, max_positions: int) -> RopeConfig:
    """transformers 4 writes `rope_theta` beside `rope_scaling`, and transformers 5 nests all in `rope_parameters`."""
    rope = setting(raw, "rope_parameters", dict, {}) | setting(raw, "rope_scaling", dict, {})
    theta = setting(rope, "rope_theta", float, setting(raw, "rope_theta", float, 10_000.0))
    known = {"rope_theta", "rope_type", "type", "original_max_position_embeddings"}
    scaling: LinearScaling | Llama3Scaling | None
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            scaling = None
        case "linear":
            known |= {"factor"}
            scaling = LinearScaling(setting(rope, "factor", float))
        case "llama3":
            known |= {"factor", "low_freq_factor", "high_freq_factor"}
            low, high = setting(rope, "low_freq_factor", float), setting(rope, "high_freq_factor", float)
            if high <= low:
                raise CheckpointError(f"high_freq_factor ({high}) in config.json must exceed low_freq_factor ({low})")
            original = setting(rope, "original_max_position_embeddings", int, max_positions)
            scaling = Llama3Scaling(setting(rope, "factor", float), low, high, original)
        case other:
            raise CheckpointError(f"the RoPE type {other!r} is not supported, only default, linear and llama3")
    for key in sorted(rope.keys() - known):
        if rope[key] not in (None, _FIXED.get(key)):
            raise CheckpointError(f"the RoPE setting {key!r} in config.json is not supported")
    return RopeConfig(theta, scaling)


def _eos_token_ids(raw: Json) -> tuple[int, ...]:
    value = raw.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return tuple(ids)


def setting[T](raw: Json, key: str, kind: type[T], default: T | None = None) -> T:
    """A null counts as missing, and a key with no default is required."""
    value: Any = raw.get(key)
    if value is None:
        if default is None:
            raise CheckpointError(f"config.json has no {key}")
        return default
    if kind is float and type(value) is int:
        value = float(value)
    in_range = type(value) not in (int, float) or 0 < value < math.inf
    if not in_range or type(value) is not kind:
        raise CheckpointError(f"{key} in config.json must be {_EXPECTED[kind]}, not {value!r}")
    return value
