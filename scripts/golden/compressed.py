"""Write a tiny random Llama in compressed-tensors' integer and 4-bit float formats into tests/golden/quantized.

The library chooses each layer's config group, packs it and writes the config. It then unpacks the weights, and
transformers gives their logits. Needs torch and transformers, and `pip install --no-deps compressed-tensors loguru`.
Name the cases to write, or none for all but `ct-act-order`, which the library has dropped since 0.15.0.1.
"""

import json
import sys
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from quantized import GOLDEN, SHAPE, random_llama, save_logits
from safetensors.torch import save_file

ATTENTION = "re:.*self_attn.*_proj"
STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": False}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
FLOAT4 = {"num_bits": 4, "type": "float"}
MXFP4 = FLOAT4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NVFP4 = FLOAT4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}


def integers(bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    size = {"group_size": 16} if strategy == "group" else {}
    return {"num_bits": bits, "type": "int", "strategy": strategy} | size | more


def group(weights: dict[str, Any], layout: str, target: str = "Linear", **more: Any) -> dict[str, Any]:
    return {"targets": [target], "weights": weights, "format": layout} | more


def case(*groups: dict[str, Any], ignore: tuple[str, ...] = ("lm_head",), **more: Any) -> dict[str, Any]:
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    return {"config_groups": named, "ignore": list(ignore)} | more


CASES = {
    "ct-int4": case(group(integers(4, "group", actorder="weight"), "pack-quantized")),
    "ct-int4-asymmetric": case(
        group(integers(4, "group", symmetric=False), "pack-quantized"),
        group(integers(4, "channel", symmetric=False), "pack-quantized", ATTENTION),
        group(integers(4, "tensor", symmetric=False), "pack-quantized", "re:.*down_proj"),
    ),
    "ct-int4-float32": case(
        group(integers(4, "group"), "pack-quantized"),
        group(integers(4, "channel", symmetric=False), "pack-quantized", ATTENTION),
    ),
    "ct-int8": case(
        group(integers(8, "channel"), "int-quantized", input_activations=STATIC_INT8),
        group(integers(8, "tensor"), "int-quantized", ATTENTION, input_activations=STATIC_INT8),
        kv_cache_scheme=FP8 | {"strategy": "tensor"},
    ),
    "ct-int8-asymmetric": case(
        group(integers(8, "group", symmetric=False), "pack-quantized"),
        group(integers(8, "channel", symmetric=False), "int-quantized", ATTENTION, input_activations=STATIC_INT8),
    ),
    "ct-mxfp4": case(group(MXFP4, "mxfp4-pack-quantized")),
    "ct-nvfp4": case(group(NVFP4, "nvfp4-pack-quantized", input_activations=NVFP4 | {"dynamic": "local"})),
    "ct-mixed": case(
        group(FP8, "float-quantized", input_activations=FP8 | {"strategy": "token", "dynamic": True}),
        group(NVFP4, "nvfp4-pack-quantized", "re:.*(gate|up)_proj"),
        group(integers(4, "group"), "int-quantized", "model.layers.0.mlp.down_proj"),
        group(integers(8, "group"), "pack-quantized", "lm_head"),
        ignore=("re:.*o_proj",),
    ),
    "ct-act-order": case(group(integers(4, "group", symmetric=False, actorder="group"), "pack-quantized")),
}


def calibrate(layer: Any, dtype: torch.dtype) -> None:
    """As llm-compressor's plainest observer does. Scales have the dtype that the model was loaded in."""
    arguments = layer.quantization_scheme.weights
    weight = layer.weight
    if hasattr(layer, "weight_g_idx"):
        # Layers that read one input choose the same order.
        order = torch.randperm(layer.in_features, generator=torch.Generator().manual_seed(0))
        layer.weight_g_idx[order] = (torch.arange(layer.in_features) // arguments.group_size).int()
        weight = weight[:, order]
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    groups = weight.reshape(*layer.weight_scale.shape, -1)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, global_scale)
    layer.weight_scale.data = scales.to(dtype)
    layer.weight_zero_point.copy_(zeros)


def unpacked(layer: Any) -> torch.Tensor:
    """In float32. The library's own result has been rounded to bfloat16 by then."""
    scheme = layer.quantization_scheme
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    stored = dict(layer.state_dict())
    if (scheme.weights.type, scheme.weights.num_bits) != ("float", 4):
        return compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)["weight"]
    codes = unpack_fp4_from_uint8(stored["weight_packed"], layer.out_features, layer.in_features, torch.float32)
    scales = stored["weight_scale"]
    scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
    matrix = dequantize(codes, scales.float(), args=scheme.weights, global_scale=stored.get("weight_global_scale"))
    assert torch.equal(matrix.bfloat16(), compressor.decompress(stored, scheme)["weight"])
    return matrix


def write(name: str) -> None:
    model = random_llama()
    plain = {key: weight.half() for key, weight in model.state_dict().items()}
    apply_quantization_config(model, QuantizationConfig(**CASES[name]))
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and hasattr(layer, "quantization_scheme")
    }
    for key, parameter in model.named_parameters():
        if key not in plain and not key.endswith("g_idx"):
            parameter.fill_(1)  # the scales of activations, keys and values, which start as any bytes at all
    for layer in layers.values():
        calibrate(layer, torch.float32 if name.endswith("float32") else torch.bfloat16)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    folder = GOLDEN / name
    folder.mkdir(exist_ok=True)
    quantized = {f"{path}.weight" for path in layers}
    tensors = dict(model.state_dict()) | {key: weight for key, weight in plain.items() if key not in quantized}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SHAPE | {"model_type": "llama"}))
    compressor.update_config(str(folder))

    reference = random_llama()
    for path, layer in layers.items():
        weight = reference.get_submodule(path).weight
        matrix = unpacked(layer)
        assert (matrix - weight).norm() < 0.2 * weight.norm()
        weight.copy_(matrix)
    save_logits(reference, folder)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES.keys() - {"ct-act-order"}:
        write(name)
