"""LoRA adapters as PEFT saves them."""

import math
import re
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from specjax.checkpoint import files, hub
from specjax.checkpoint.folder import local_folder, open_file
from specjax.checkpoint.settings import Json
from specjax.checkpoint.tensor import FLOATS, Tensor
from specjax.errors import CheckpointError
from specjax.model.adapters.lora import Lora, adaptable_layers
from specjax.model.layers.linear import linears
from specjax.model.registry import weight_map_of
from specjax.model.target import Target

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_NAME = re.compile(r"(?:base_model\.model\.)?([\w.]+)\.lora_([AB])\.weight")
# The keys of PEFT 0.22 that are applied here, that the tensors show, or that matter only in training. Any other one
# must be switched off, since it may be a variant that computes something else.
_UNDERSTOOD = {
    *(
        "peft_type",
        "peft_version",
        "task_type",
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
        "inference_mode",
    ),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "runtime_config", "megatron_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),  # see `init_lora_weights`
    "qalora_group_size",  # written even when `use_qalora` is off
}
# The starts that leave the model's weights alone. Others take the adapter's first values out of them.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def read_lora(source: str | Path, model: Target, max_rank: int, revision: str | None = None) -> Lora:
    """For a model that is not split. It may be abstract."""
    raw, folder = screen_lora(source, max_rank, revision)
    if isinstance(folder, hub.Snapshot):
        folder.fetch_first(_WEIGHTS)
        folder = folder.folder
    tensors = open_file(next((folder / name for name in _WEIGHTS if (folder / name).exists()), folder / _WEIGHTS[0]))
    roots = ["", *(f"{root.model}." for root in weight_map_of(model.config).roots)]
    shapes = {
        module: (outputs.stop - outputs.start, layer.spec.inputs)
        for layer in adaptable_layers(model).values()
        for module, outputs in layer.modules.items()
    }
    modules = {root + module: module for root in roots for module in shapes}

    lora = []
    for name in tensors:
        found = _NAME.fullmatch(name)
        if not found or found[1] not in modules:
            raise CheckpointError(f"{source} holds {name!r}; only LoRA on {_adaptable_parts(model)} is supported")
        a, b = (tensors.get(f"{name[: found.start(2)]}{half}.weight") for half in "AB")
        if a is None or b is None:
            raise CheckpointError(f"{source} has only one of lora_A and lora_B for {found[1]}")
        if found[2] == "A":
            rank = _check_pair(f"{source}, in {found[1]},", a, b, shapes[modules[found[1]]], max_rank)
            scale = _scale(source, raw, found[1], rank)
            lora.append((modules[found[1]], _values(source, a, 1, model.dtype), _values(source, b, scale, model.dtype)))
    if not lora:
        raise CheckpointError(f"{source} holds no tensors")
    return lora


def screen_lora(source: str | Path, max_rank: int, revision: str | None = None) -> tuple[Json, Path | hub.Snapshot]:
    """Its settings and its place. Raises if they rule it out, and fetches no weights."""
    folder = local_folder(source, revision)
    if folder is not None:
        return _read_settings(source, folder), folder
    snapshot = hub.fetch_file(str(source), _CONFIG, revision)
    raw = _read_settings(source, snapshot.folder)
    if type(raw.get("r")) is int and raw["r"] > max_rank and not raw.get("rank_pattern"):
        raise CheckpointError(f"{source} has the rank {raw['r']}; raise max_lora_rank, which is {max_rank}")
    return raw, snapshot


def _read_settings(source: str | Path, folder: Path) -> Json:
    raw = files.read_json(folder / _CONFIG)
    if (kind := raw.get("peft_type")) != "LORA":
        hint = "; give a tuned prompt's vectors as part of the prompt" if kind == "PROMPT_TUNING" else ""
        raise CheckpointError(f"{source} has the peft_type {kind!r:.40}, and only 'LORA' is supported{hint}")
    for option, value in raw.items():
        if value and option not in _UNDERSTOOD:
            raise CheckpointError(
                f"{source} uses {option:.60}, which is not supported; merge it into the model with PEFT"
            )
    start = raw.get("init_lora_weights")
    if start is not None and str(start).lower() not in _PLAIN_STARTS:
        raise CheckpointError(
            f"{source} was started with {start!r:.40}, which may have changed the model's own weights; "
            "have PEFT convert it to a plain LoRA as it saves"
        )
    return raw


def _adaptable_parts(model: Target) -> str:
    if any(linear.spec.experts for _, linear in linears(model)):
        return "this model's attention and dense MLPs, and none on its experts or their routers,"
    return "this model's attention and MLPs"


def _check_pair(where: str, a: Tensor, b: Tensor, shape: tuple[int, int], max_rank: int) -> int:
    rank = a.shape[0] if a.shape else 0
    if not rank or (a.shape, b.shape) != ((rank, shape[1]), (shape[0], rank)) or {a.dtype, b.dtype} - set(FLOATS):
        raise CheckpointError(
            f"{where} has {b.dtype}{list(b.shape)} times {a.dtype}{list(a.shape)} for a matrix of {list(shape)}; "
            "it was trained for another model"
        )
    if rank > max_rank:
        raise CheckpointError(f"{where} has the rank {rank}; raise max_lora_rank, which is {max_rank}")
    return rank


def _values(source: str | Path, tensor: Tensor, scale: float, dtype: DTypeLike) -> np.ndarray:
    """Every row's matmul reads every slot, where zero times a NaN would be NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = scale * tensor.read().astype(np.float32)
        finite = np.isfinite(values.astype(dtype)).all()
    if not finite:
        raise CheckpointError(f"{source} has weights that are NaN or infinite in {np.dtype(dtype)}")
    return values


def _scale(source: str | Path, raw: Json, module: str, rank: int) -> float:
    """The first pattern that matches the end of the module's name gives its alpha."""
    try:
        patterns = (raw.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matching, raw.get("lora_alpha", 8)) / (math.sqrt(rank) if raw.get("use_rslora") else rank)
    except (AttributeError, TypeError, re.error) as error:
        raise CheckpointError(f"{source} has a lora_alpha or alpha_pattern that cannot be read: {error}") from None
