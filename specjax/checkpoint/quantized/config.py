"""What `quantization_config` in a published config.json says of the tensors."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specjax.checkpoint import files
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Float8:
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale, unless a row or the matrix does


@dataclasses.dataclass(frozen=True)
class Awq:
    group_size: int | None  # None if a row is one group


@dataclasses.dataclass(frozen=True)
class Gptq:
    group_size: int | None
    bits: int
    zero_offset: int  # the first version of the format stores each zero less one


type Format = Float8 | Awq | Gptq


def with_modelopt_quantization(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Model Optimizer long kept its settings in a file of their own. It writes one for an unquantized head too."""
    path = folder / files.MODELOPT_QUANTIZATION
    if config.get("quantization_config") or not path.exists():
        return config
    raw = files.read_json(path)
    settings = raw.get("quantization", raw)
    if not isinstance(settings, dict):
        raise CheckpointError(f"quantization in {path} must be an object")
    if not settings.get("quant_algo") and not settings.get("kv_cache_quant_algo"):
        return config
    return config | {"quantization_config": settings | {"quant_method": "modelopt"}}


def quantization_format(config: Json) -> Format | None:
    """None if the checkpoint is not quantized. Whatever would be misread is refused."""
    if not (raw := setting(config, "quantization_config", dict, {})):
        return None
    readers: dict[str, Callable[[Json], Format]] = {
        "fp8": _fp8,
        "compressed-tensors": _compressed_tensors,
        "modelopt": _modelopt,
        "awq": _awq,
        "gptq": _gptq,
    }
    return readers[_one_of(raw, "quant_method", *readers, default=_unnamed_method(raw))](raw)


def _unnamed_method(raw: Json) -> str | None:
    if "quant_algo" in raw or "quantization" in raw:
        return "modelopt"
    return "bitsandbytes" if "load_in_8bit" in raw else None


def _fp8(raw: Json) -> Float8:
    _one_of(raw, "fmt", "e4m3", default="e4m3")
    return Float8(_block(raw, "weight_block_size"))


def _compressed_tensors(raw: Json) -> Float8:
    _one_of(raw, "format", "float-quantized", "naive-quantized")
    _one_of(setting(raw, "sparsity_config", dict, {}), "format", "dense", default="dense")
    _refuse(raw, "transform_config")
    groups, blocks = setting(raw, "config_groups", dict), set()
    for name in groups:
        weights = setting(setting(groups, name, dict), "weights", dict)
        _one_of(weights, "type", "float")
        _one_of(weights, "num_bits", 8)
        _one_of(weights, "symmetric", True, default=True)
        _one_of(weights, "strategy", "tensor", "channel", "block", default="tensor")
        blocks.add(_block(weights, "block_structure"))
    if len(sizes := blocks - {None}) > 1:
        raise CheckpointError("more than one block_structure in quantization_config is not supported")
    return Float8(next(iter(sizes), None))


def _modelopt(raw: Json) -> Float8:
    """With no `quant_algo` only the cache was quantized, and no matrix is stored in 8 bits."""
    _one_of(
        setting(raw, "quantization", dict, dict(raw)), "quant_algo", "fp8", "fp8_per_channel_per_token", default="fp8"
    )
    return Float8()


def _awq(raw: Json) -> Awq:
    for key in ("version", "format"):
        _one_of(raw, key, "gemm", default="gemm")
    _one_of(raw, "bits", 4, default=4)
    _one_of(raw, "zero_point", True, default=True)
    if str(raw.get("backend")).lower() == "llm-awq":
        raise CheckpointError("backend 'llm-awq' in quantization_config is not supported, only AutoAWQ's layout")
    return Awq(_group_size(raw))


def _gptq(raw: Json) -> Gptq:
    for key in ("is_marlin_format", "dynamic", "adapter", "rotation"):
        _refuse(raw, key)
    _one_of(raw, "pack_dtype", "int32", default="int32")
    layout = _one_of(
        raw, "checkpoint_format" if "checkpoint_format" in raw else "format", "gptq", "gptq_v2", default="gptq"
    )
    if (bits := _one_of(raw, "bits", 4, 8)) == 8 and raw.get("sym") is False:
        raise CheckpointError("8-bit GPTQ with sym false in quantization_config is not supported")
    return Gptq(_group_size(raw), int(bits), zero_offset=int(layout == "gptq"))


def _group_size(raw: Json) -> int | None:
    return None if raw.get("group_size") == -1 else setting(raw, "group_size", int, 128)


def _block(raw: Json, key: str) -> tuple[int, int] | None:
    match raw.get(key):
        case None:
            return None
        case [int(rows), int(inputs)] if min(rows, inputs) > 0:
            return rows, inputs
    raise CheckpointError(f"{key} in quantization_config must be two positive integers, not {raw[key]!r}")


def _one_of(raw: Json, key: str, *accepted: Any, default: Any = None) -> Any:
    value = default if raw.get(key) is None else raw[key]
    if (plain := value.lower() if isinstance(value, str) else value) not in accepted:
        raise CheckpointError(
            f"{key} {value!r} in quantization_config is not supported, only {', '.join(map(str, accepted))}"
        )
    return plain


def _refuse(raw: Json, key: str) -> None:
    if raw.get(key):
        raise CheckpointError(f"{key} in quantization_config is not supported")
