"""From config.json, in any of its published spellings, to the configuration of a family."""

import dataclasses
import json

from specjax.checkpoint import files, hub
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.quantized.config import quantization_format
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError, ConfigError
from specjax.model.config import ModelConfig
from specjax.model.loading.auto_config import with_defaults
from specjax.model.registry import family_of


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    """The configuration of a whole model, which stops at the EOS ids of generation_config.json as well as its own."""
    with checkpoint.named_in_errors():
        raw = _model_json(checkpoint)
        known = family_of(_model_type(raw)).architectures
        architectures = raw.get("architectures")
        if architectures and architectures not in [[name] for name in known]:
            raise CheckpointError(f"the architecture {architectures} is not supported, only {known[0]}")
        quantization_format(raw)  # for its refusals: it describes the tensors, not the model
        config = config_from_json({**raw, "quantization_config": None})
        eos = dict.fromkeys(config.eos_token_ids + _eos_token_ids(checkpoint.generation_config))
    return dataclasses.replace(config, eos_token_ids=tuple(eos))


def config_from_json(raw: Json) -> ModelConfig:
    """Missing keys get transformers' defaults. `architectures` is not looked at, as each drafter has its own."""
    model_type = _model_type(raw)
    family = family_of(model_type)
    quantization = setting(raw, "quantization_config", dict, {})
    if quantization:
        method = quantization.get("quant_method", "unnamed")
        raise CheckpointError(f"quantization_config ({method}) is not supported for a drafter's network")
    text = family.text_settings({**raw, "model_type": model_type})
    eos = dict.fromkeys(_eos_token_ids(raw) + _eos_token_ids(text))
    try:
        config = family.read_config(with_defaults(text))
        source = json.dumps({key: value for key, value in text.items() if key != "quantization_config"})
        return dataclasses.replace(config, eos_token_ids=tuple(eos), source=source)
    except ConfigError as error:
        raise CheckpointError(f"config.json is inconsistent: {error}") from None


def _model_type(raw: Json) -> object:
    """Drafters' heads and the oldest checkpoints do not name theirs."""
    return "llama" if raw.get("model_type") is None else raw["model_type"]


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


def _eos_token_ids(raw: Json) -> tuple[int, ...]:
    value = raw.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return tuple(ids)
