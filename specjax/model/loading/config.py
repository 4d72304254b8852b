"""Between config.json, in any of its published spellings, and a `LlamaConfig`."""

import dataclasses
from typing import Any

from specjax.checkpoint import files, hub
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.quantized.config import quantization_format
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError, ConfigError
from specjax.model.config import LlamaConfig
from specjax.model.layers.rope import RopeConfig, YarnScaling
from specjax.model.loading.families import FAMILIES, family_of
from specjax.model.loading.rope_config import rope_from_json, rope_to_json

_MOST_POSITIONS = 2**31 - 1  # they are int32


def read_config(checkpoint: Checkpoint) -> LlamaConfig:
    """The configuration of a whole model, which stops at the EOS ids of generation_config.json as well as its own."""
    with checkpoint.named_in_errors():
        raw = _model_json(checkpoint)
        known = family_of(raw).architectures
        if (architectures := raw.get("architectures")) and architectures not in [[name] for name in known]:
            raise CheckpointError(f"the architecture {architectures} is not supported, only {known[0]}")
        quantization_format(raw)  # for its refusals: it describes the tensors, not the model
        config = config_from_json({**raw, "quantization_config": None})
        eos = dict.fromkeys(config.eos_token_ids + _eos_token_ids(checkpoint.generation_config))
    return dataclasses.replace(config, eos_token_ids=tuple(eos))


def _model_json(checkpoint: Checkpoint) -> Json:
    """A model saved with its Medusa heads may have their config.json, which only names the model they were put on."""
    raw, base = checkpoint.config, checkpoint.config.get("base_model_name_or_path")
    if "hidden_size" in raw or not isinstance(base, str) or "model.norm.weight" not in checkpoint.tensors:
        return raw
    if base.startswith(("/", ".", "~")) or base.count("/") != 1:
        raise CheckpointError(
            f"config.json only names the folder {base!r:.80}; put that model's config.json in its place"
        )
    return files.read_json(hub.fetch_files(base, files.CONFIG) / files.CONFIG)


def config_from_json(raw: Json) -> LlamaConfig:
    """Missing keys get transformers' defaults. `architectures` is not looked at, as each drafter has its own."""
    family = family_of(raw)
    raw = family.completed(raw)
    _refuse_unsupported(raw)
    hidden_size, heads = setting(raw, "hidden_size", int), setting(raw, "num_attention_heads", int)
    num_layers = setting(raw, "num_hidden_layers", int)
    max_positions = setting(raw, "max_position_embeddings", int, 2048)
    rope = rope_from_json(raw, max_positions)
    try:
        return LlamaConfig(
            vocab_size=setting(raw, "vocab_size", int),
            hidden_size=hidden_size,
            intermediate_size=setting(raw, "intermediate_size", int),
            num_layers=num_layers,
            num_heads=heads,
            num_kv_heads=setting(raw, "num_key_value_heads", int, heads),
            head_dim=setting(raw, "head_dim", int, hidden_size // heads),
            max_positions=max(max_positions, _scaled_context(raw, rope)),
            norm_eps=setting(raw, "rms_norm_eps", float, 1e-6),
            rope=rope,
            tie_embeddings=setting(raw, "tie_word_embeddings", bool, False),
            eos_token_ids=_eos_token_ids(raw),
            windows=family.windows(raw, num_layers),
            **family.parts(raw),
        )
    except ConfigError as error:
        raise CheckpointError(f"config.json is inconsistent: {error}") from None


def config_to_json(config: LlamaConfig) -> dict[str, Any]:
    """As the first family that has its layers. A Mistral with no window is a Llama."""
    if any(config.windows):
        raise ConfigError("a model with a sliding window cannot be exported")
    biases = {"attention_bias": config.out_bias, "mlp_bias": config.mlp_bias}
    fitting = [
        name for name, family in FAMILIES.items() if dataclasses.replace(config, **family.parts(biases)) == config
    ]
    if not fitting:
        raise ConfigError("no model_type has this combination of qkv_bias, out_bias, mlp_bias and qk_norm")
    return {
        "architectures": [FAMILIES[fitting[0]].architectures[0]],
        "model_type": fitting[0],
        "hidden_act": "silu",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
        **biases,
        **rope_to_json(config.rope),
    }


def _refuse_unsupported(raw: Json) -> None:
    if raw.get("hidden_act") not in (None, "silu"):
        raise CheckpointError(f"hidden_act {raw['hidden_act']!r} in config.json is not supported, only 'silu'")
    if raw.get("dual_chunk_attention_config"):
        raise CheckpointError("dual_chunk_attention_config in config.json is not supported")
    if quantization := setting(raw, "quantization_config", dict, {}):
        method = quantization.get("quant_method", "unnamed")
        raise CheckpointError(f"quantization_config ({method}) is not supported for a drafter's network")


def _scaled_context(raw: Json, rope: RopeConfig) -> int:
    """The context that RoPE scaling reaches. Qwen's recipe for YaRN and Vicuna's 16K models keep the old limit."""
    if isinstance(rope.scaling, YarnScaling):
        return round(min(rope.scaling.factor * rope.scaling.original_max_positions, _MOST_POSITIONS))
    return setting(raw, "max_sequence_length", int, 1)


def _eos_token_ids(raw: Json) -> tuple[int, ...]:
    value = raw.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return tuple(ids)
