"""What `quantization_config` in a published config.json says of the tensors."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from specjax.checkpoint import files
from specjax.checkpoint.quantized.forms import Awq, CompressedIntegers, Float4, Float8, Form, Gptq, Mixed
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.matmul.rounding import FLOAT4_GROUPS

# Each of compressed-tensors' formats, with the types and widths of code that it is read with.
_COMPRESSED_CODES = {
    "pack-quantized": [("int", 4), ("int", 8)],
    "int-quantized": [("int", 4), ("int", 8)],
    "float-quantized": [("float", 8)],
    "naive-quantized": [("int", 4), ("int", 8), ("float", 8)],
    "mxfp4-pack-quantized": [("float", 4)],
    "nvfp4-pack-quantized": [("float", 4)],
}
_MODELOPT_ALGORITHMS: dict[str, Form] = {
    "fp8": Float8(),
    "fp8_per_channel_per_token": Float8(),
    "nvfp4": Float4("modelopt", "nvfp4"),
    "w4a16_nvfp4": Float4("modelopt", "nvfp4"),
}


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


def quantization_format(config: Json) -> Form | Mixed | None:
    """None if the checkpoint is not quantized. Whatever would be misread is refused."""
    if not (raw := setting(config, "quantization_config", dict, {})):
        return _early_compressed_tensors(setting(config, "compression_config", dict, {}))
    readers: dict[str, Callable[[Json], Form | Mixed]] = {
        "fp8": _fp8,
        "compressed-tensors": _compressed_tensors,
        "modelopt": _modelopt,
        "awq": _awq,
        "gptq": _gptq,
        "mxfp4": lambda _: Float4("gpt-oss", "mxfp4"),
    }
    return readers[_one_of(raw, "quant_method", *readers, default=_unnamed_method(raw))](raw)


def _unnamed_method(raw: Json) -> str | None:
    if "quant_algo" in raw or "quantization" in raw:
        return "modelopt"
    return "bitsandbytes" if "load_in_8bit" in raw else None


def _fp8(raw: Json) -> Float8:
    _one_of(raw, "fmt", "e4m3", default="e4m3")
    return Float8(_block(raw, "weight_block_size"))


def _early_compressed_tensors(raw: Json) -> Form | Mixed | None:
    """Early releases wrote under another key, also for weights that are only pruned."""
    if "config_groups" in raw:
        return _compressed_tensors(raw)
    _refuse_sparsity(raw)
    return None


def _refuse_sparsity(raw: Json) -> None:
    """Pruned weights that are stored in full are plain weights."""
    _one_of(setting(raw, "sparsity_config", dict, {}), "format", "dense", default="dense")


def _compressed_tensors(raw: Json) -> Form | Mixed:
    layout = _one_of(raw, "format", *_COMPRESSED_CODES, "mixed-precision")
    _refuse_sparsity(raw)
    for key in ("transform_config", "moe_sparsity_config"):
        _refuse(raw, key)
    named = setting(raw, "config_groups", dict)
    groups = [setting(named, name, dict) for name in named]
    # A group with no weights is about activations alone.
    forms = [_compressed_group(group, layout) for group in groups if group.get("weights") is not None]
    if not forms:
        raise CheckpointError("config_groups in quantization_config has no weights")
    if len({form.block for form in forms if isinstance(form, Float8)} - {None}) > 1:
        raise CheckpointError("more than one block_structure in quantization_config is not supported")
    # Scales by row or by matrix are read under a form with blocks too.
    blocks = next((form for form in forms if isinstance(form, Float8) and form.block), Float8())
    return _together(blocks if isinstance(form, Float8) else form for form in forms)


def _compressed_group(group: Json, shared_layout: str) -> Form:
    layout = _one_of(group, "format", *_COMPRESSED_CODES, default=shared_layout)
    weights = setting(group, "weights", dict)
    _refuse(weights, "dynamic")
    kind = _one_of(weights, "type", "int", "float", default="int")
    bits = int(_one_of(weights, "num_bits", 4, 8, default=8))
    if (kind, bits) not in _COMPRESSED_CODES[layout]:
        raise CheckpointError(
            f"format {layout!r} with type {kind!r} and num_bits {bits} in quantization_config is not supported"
        )
    by_default = "tensor" if weights.get("group_size") in (None, -1) else "group"
    if kind == "int":
        strategy = _one_of(weights, "strategy", "tensor", "channel", "group", default=by_default)
        size = setting(weights, "group_size", int) if strategy == "group" else None
        symmetric = setting(weights, "symmetric", bool, default=True)
        return CompressedIntegers(bits, packed=layout == "pack-quantized", symmetric=symmetric, group_size=size)
    _one_of(weights, "symmetric", True, default=True)
    if bits == 8:
        _one_of(weights, "strategy", "tensor", "channel", "block", default=by_default)
        return Float8(_block(weights, "block_structure"))
    form = Float4("compressed-tensors", "mxfp4" if layout.startswith("mxfp4") else "nvfp4")
    _one_of(weights, "strategy", "group", "tensor_group", default=by_default)
    _one_of(weights, "group_size", FLOAT4_GROUPS[form.scheme])
    scales = "torch.uint8" if form.scheme == "mxfp4" else "torch.float8_e4m3fn"
    _one_of(weights, "scale_dtype", scales, default=scales)
    return form


def _modelopt(raw: Json) -> Form | Mixed:
    """With no `quant_algo` only the cache was quantized, and no matrix is stored in 8 bits."""
    settings = setting(raw, "quantization", dict, dict(raw))
    if _one_of(settings, "quant_algo", *_MODELOPT_ALGORITHMS, "mixed_precision", default="fp8") != "mixed_precision":
        return _modelopt_layer(settings)
    layers = setting(settings, "quantized_layers", dict, {})
    if not layers:
        raise CheckpointError(f"quant_algo {settings['quant_algo']!r} in quantization_config needs quantized_layers")
    return _together(_modelopt_layer(setting(layers, name, dict)) for name in layers)


def _modelopt_layer(raw: Json) -> Form:
    for key in ("pre_quant_scale", "has_zero_point"):
        _refuse(raw, key)
    form = _MODELOPT_ALGORITHMS[_one_of(raw, "quant_algo", *_MODELOPT_ALGORITHMS, default="fp8")]
    if isinstance(form, Float4):
        _one_of(raw, "group_size", FLOAT4_GROUPS[form.scheme], default=FLOAT4_GROUPS[form.scheme])
    return form


def _together(forms: Iterable[Form]) -> Form | Mixed:
    distinct = tuple(dict.fromkeys(forms))
    return distinct[0] if len(distinct) == 1 else Mixed(distinct)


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
