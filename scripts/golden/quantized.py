"""Write a tiny random Llama in each published quantized layout into tests/golden/quantized.

Each library packs its own layout and unpacks it again, and transformers gives the logits of the unpacked weights.
Needs torch and transformers, and `pip install --no-deps autoawq auto-gptq compressed-tensors loguru`.
"""

import copy
import functools
import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

GOLDEN = GOLDEN_ROOT / "quantized"
SHAPE: dict[str, Any] = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
GROUP, BLOCK, LENGTH = 16, [8, 16], 24

# A layer's stored tensors, and the matrix that they stand for.
Stored = tuple[dict[str, torch.Tensor], torch.Tensor]


def part_of(package: str, module: str) -> Any:
    """Import a module without running its package's `__init__`, which needs an old release of transformers."""
    if package not in sys.modules:
        spec = importlib.util.find_spec(package)
        assert spec is not None, f"{package} is not installed"
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{package}.{module}")


def awq(layer: torch.nn.Linear) -> Stored:
    groups = layer.weight.reshape(layer.out_features, -1, GROUP)
    scales = ((groups.amax(-1) - groups.amin(-1)) / 14).half().float()  # a spare code leaves room to round the zero
    zeros = torch.ceil(-groups.amin(-1) / scales)
    gemm = part_of("awq", "modules.linear.gemm").WQLinear_GEMM
    packed = gemm.from_linear(layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    dequantize = part_of("awq", "utils.packing_utils").dequantize_gemm
    return packed.state_dict(), dequantize(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T


def gptq(layer: torch.nn.Linear, bits: int, group_size: int, *, sym: bool, desc_act: bool, v2: bool = False) -> Stored:
    solver = part_of("auto_gptq", "quantization.gptq").GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=sym)
    # Layers that read one input see the same samples, and so choose the same order.
    solver.add_batch(torch.randn(256, layer.in_features, generator=torch.Generator().manual_seed(0)), None)
    scales, zeros, g_idx = solver.fasterquant(group_size=group_size, actorder=desc_act)
    kind = part_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = kind(bits, group_size, layer.in_features, layer.out_features, bias=True, weight_dtype=torch.float32)
    packed.pack(layer, scales, zeros, g_idx)
    packed.scales = packed.scales.half().float()  # releases store them in float16
    tensors = packed.state_dict() | {"scales": packed.scales.half()}  # with a bias of zeros, as old releases have
    if v2:
        tensors["qzeros"] = tensors["qzeros"] + 0x11111111  # as GPTQModel converts it
    return tensors, packed(torch.eye(layer.in_features)).T


def fp8_blocks(layer: torch.nn.Linear) -> Stored:
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(BLOCK[0], BLOCK[1])))
    codes, scales = Fp8Quantize(quantizer)._quantize_one("weight", layer.weight).values()
    matrix = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, matrix


def compressed(layer: torch.nn.Linear, strategy: str) -> Stored:
    from compressed_tensors.compressors import FloatQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(**float_weights(strategy))
    rows = layer.weight if strategy == "channel" else layer.weight.flatten()
    scales, _ = calculate_qparams(rows.amin(-1, keepdim=True), rows.amax(-1, keepdim=True), arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    tensors = FloatQuantizationCompressor.compress({"weight": layer.weight, "weight_scale": scales}, scheme)
    matrix = FloatQuantizationCompressor.decompress(tensors, scheme)["weight"]
    return tensors | {"input_scale": torch.ones(1)}, matrix


def float_weights(strategy: str) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy}


def compressed_case(strategy: str) -> tuple[Callable[[torch.nn.Linear], Stored], dict[str, Any]]:
    groups = {"group_0": {"targets": ["Linear"], "weights": float_weights(strategy)}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    return functools.partial(compressed, strategy=strategy), settings


def gptq_case(v2: bool = False, **settings: Any) -> tuple[Callable[[torch.nn.Linear], Stored], dict[str, Any]]:
    layout = {"quant_method": "gptq", "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    return functools.partial(gptq, v2=v2, **settings), layout | settings


CASES = {
    "awq": (awq, {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP, "zero_point": True}),
    "gptq": gptq_case(bits=4, group_size=GROUP, sym=False, desc_act=False),
    "gptq-v2": gptq_case(bits=4, group_size=48, sym=False, desc_act=False, v2=True),  # each last group is short
    "gptq-act-order": gptq_case(bits=4, group_size=GROUP, sym=False, desc_act=True),
    "gptq-8": gptq_case(bits=8, group_size=-1, sym=True, desc_act=False),
    "fp8-blocks": (fp8_blocks, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}),
    "fp8-channel": compressed_case("channel"),
    "fp8-tensor": compressed_case("tensor"),
}


def random_llama() -> LlamaForCausalLM:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SHAPE)).eval()
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.copy_((1 + 0.3 * noise if weight.ndim == 1 else noise / weight.shape[1] ** 0.5).half())
    return model


def write(folder: Path, store: Callable[[torch.nn.Linear], Stored], settings: dict[str, Any]) -> None:
    model = random_llama()
    tensors = {name: weight.half() for name, weight in model.state_dict().items()}
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            stored, matrix = store(copy.deepcopy(layer))
            assert (matrix - layer.weight).norm() < 0.2 * layer.weight.norm()
            layer.weight.copy_(matrix)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{leaf}": tensor.contiguous() for leaf, tensor in stored.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = SHAPE | {"model_type": "llama", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_logits(model, folder)


def save_logits(model: LlamaForCausalLM, folder: Path) -> None:
    tokens = torch.randint(SHAPE["vocab_size"], (1, LENGTH))
    np.savez(folder / "expected.npz", tokens=tokens.numpy(), logits=model(tokens).logits.numpy())


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.cuda.synchronize = lambda device=None: None  # AutoGPTQ calls it on a CPU too
    for case, (store, settings) in CASES.items():
        write(GOLDEN / case, store, settings)
