"""What transformers makes of the keys that a config.json leaves out, or spells in an older way."""

import dataclasses
import math
import typing
from typing import Any

from specjax.checkpoint.settings import Json, setting
from specjax.checkpoint.transformers_import import import_transformers
from specjax.errors import CheckpointError, brief

_MOST_LAYERS = 10_000  # so that an absurd count is refused for what it is, and not by running out of memory

# transformers checks the RoPE scaling in ways that differ between its releases, so `rope_config.py` reads that itself.
# The other keys change no logit, and a strange value in one is no reason to refuse a model.
_NOT_PASSED = (
    *("rope_scaling", "rope_parameters", "model_type", "architectures", "quantization_config", "dtype", "torch_dtype"),
    *("initializer_range", "use_cache", "pretraining_tp", "attn_implementation", "output_attentions", "problem_type"),
    *("id2label", "label2id", "num_labels"),
)
_NOT_PASSED_ENDINGS = ("_token_id", "dropout", "pdrop")


def with_defaults(raw: Json) -> dict[str, Any]:
    """A `model_type` that transformers does not know gets none."""
    hidden_size = setting(raw, "hidden_size", int)
    layers = setting(raw, "num_hidden_layers", int)
    if layers > _MOST_LAYERS:
        raise CheckpointError(f"config.json has {layers} layers, and the most is {_MOST_LAYERS}")
    transformers = import_transformers()
    if raw["model_type"] not in transformers.CONFIG_MAPPING:
        return dict(raw)

    config_class = transformers.CONFIG_MAPPING[raw["model_type"]]
    given = _arguments(raw, config_class)
    heads = setting(raw, "num_attention_heads", int, 0)
    if heads and raw.get("head_dim") and hasattr(config_class, "num_attention_heads"):
        # Some releases demand that the heads divide the width even then, which a drafter's need not.
        given["hidden_size"] = heads * hidden_size
    try:
        known = transformers.AutoConfig.for_model(raw["model_type"], **given).to_dict()
    except Exception as error:  # its validators raise many types
        raise CheckpointError(
            f"config.json does not fit its model_type: {brief(error.__cause__ or error, 300)}"
        ) from error

    rope = _rope(known.get("rope_parameters") or {}, raw)
    known = {key: value for key, value in known.items() if key not in raw or not key.endswith("_token_id")}
    return {**raw, **known, "model_type": raw["model_type"], "hidden_size": hidden_size, "rope_parameters": rope}


def _arguments(raw: Json, config_class: Any) -> dict[str, Any]:
    """A null counts as missing unless the field may be null, and a whole number may stand for a float."""
    types = {field.name: typing.get_args(field.type) or (field.type,) for field in dataclasses.fields(config_class)}
    arguments = {}
    for key, value in raw.items():
        allowed = types.get(key, ())
        if key in _NOT_PASSED or key.endswith(_NOT_PASSED_ENDINGS) or key.startswith("_"):
            continue
        if value is None and type(None) not in allowed:
            continue
        arguments[key] = setting(raw, key, float) if allowed == (float,) and type(value) is int else _decoded(value)
    return arguments


def _decoded(value: Any) -> Any:
    """JSON has no infinity, so transformers writes an object for it."""
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return math.inf if value == {"__float__": "Infinity"} else value


def _rope(defaults: Json, raw: Json) -> dict[str, Any]:
    """A family may be scaled by default. A file's own scaling then takes none of those settings."""
    given = setting(raw, "rope_parameters", dict, {})
    if defaults.get("rope_type", "default") == "default":
        return _merged(defaults, given)
    if not given and not raw.get("rope_scaling"):
        return dict(defaults)
    return _merged({"rope_theta": defaults["rope_theta"]}, given)


def _merged(defaults: Json, given: Json) -> dict[str, Any]:
    """RoPE's settings, which may be nested by the type of layer. The default type is left for a given one to win."""
    merged = {key: value for key, value in defaults.items() if key != "rope_type"}
    for key, value in merged.items():
        if isinstance(value, dict):
            own = setting(given, key, dict, {})
            is_plain = value.get("rope_type", "default") == "default"  # another type's settings fit only that type
            merged[key] = _merged(value, own) if is_plain else own or value
    return merged | {
        key: value for key, value in given.items() if value is not None and not isinstance(merged.get(key), dict)
    }
