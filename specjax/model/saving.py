"""Writing a language model as a folder that transformers loads."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from specjax.atomic import write_atomically
from specjax.checkpoint import files, hub
from specjax.checkpoint.folder import local_folder
from specjax.errors import CheckpointError, ConfigError, brief
from specjax.model.adapters.reduced_head import ReducedHead
from specjax.model.config import ModelConfig
from specjax.model.draft.layers_config import layers_to_json
from specjax.model.families.llama import LlamaConfig
from specjax.model.loading.config import config_from_json
from specjax.model.loading.tensors import WEIGHTS, named_tensors, write_folder
from specjax.model.quantize import quantization_of
from specjax.model.registry import family_of, weight_map_of
from specjax.model.target import Target
from specjax.paths import expand

_SAVED_KEY = "specjax_saved"  # in config.json


def save_model(model: Target, folder: str | Path, *, tokenizer: str | Path | None = None) -> Path:
    """Write config.json and model.safetensors into a folder that is new, has no model, or was written by this function.

    `tokenizer` is a folder or a hub id whose tokenizer and chat template are copied. Returns the absolute path.
    """
    if quantization_of(model) or isinstance(model.head, ReducedHead):
        raise ConfigError("save_model takes a whole model in floats; `specjax convert` writes quantized ones")
    config = model.config
    folder = expand(folder).absolute()
    settings = _settings(config) | {"eos_token_id": config.eos_token_ids or None, "dtype": model.dtype.name}
    source = None if tokenizer is None else local_folder(tokenizer) or hub.fetch_tokenizer(str(tokenizer), None)
    weight_map = weight_map_of(config)
    names = weight_map.names(config.num_layers, weight_map.roots[0])
    try:
        _refuse_another_model(folder)
        tensors = named_tensors(model, names, transposed_experts=weight_map.transposed_experts)
        tensors = {
            name: tensor for name, tensor in tensors.items() if name not in getattr(weight_map, "zero_biases", ())
        }
        write_folder(folder, settings | {_SAVED_KEY: True}, tensors)
        if source is not None:
            _copy_tokenizer(source, folder)
    except OSError as error:
        raise CheckpointError(f"cannot write {folder}: {brief(error)}") from error
    return folder


def _settings(config: ModelConfig) -> dict[str, Any]:
    """Those that it was read from, if they still describe it."""
    if config.source is not None:
        settings = json.loads(config.source)
        # The language model of a multimodal checkpoint may be saved as the plain family that it is.
        if _describes(settings, config) or _describes(
            settings, dataclasses.replace(config, model_type=settings["model_type"])
        ):
            settings.pop("torch_dtype", None)
            return {"architectures": family_of(settings["model_type"]).architectures[:1], **settings}
    if type(config) is LlamaConfig:
        settings = layers_to_json(config)
        if _describes(settings, dataclasses.replace(config, model_type=settings["model_type"])):
            return settings
    raise ConfigError("This model's settings were changed or made in memory, and no config.json is known for them")


def _describes(settings: dict[str, Any], config: ModelConfig) -> bool:
    read = dataclasses.replace(config_from_json(settings), eos_token_ids=config.eos_token_ids, kv_dtype=config.kv_dtype)
    return config in (read, dataclasses.replace(read, **read.for_context(read.longest_context)))


def _refuse_another_model(folder: Path) -> None:
    if (folder / files.CONFIG).exists():
        is_free = files.read_json(folder / files.CONFIG).get(_SAVED_KEY) and not (folder / files.MANIFEST).exists()
    else:
        is_free = not (folder / WEIGHTS).exists()
    if not is_free:
        raise CheckpointError(f"{folder} holds a model that save_model did not write; choose another folder")


def _copy_tokenizer(source: Path, folder: Path) -> None:
    for name in (*files.TOKENIZER_FILES, *files.extra_templates(source)):
        if (source / name).exists():
            write_atomically(folder / name, (source / name).read_bytes())
