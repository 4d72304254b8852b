"""Write Model Optimizer's NVFP4 Llama and gpt-oss's MXFP4 experts into tests/golden/quantized.

Model Optimizer packs and unpacks its own matrices. transformers packs experts only on a GPU, so those are random bytes,
which it unpacks. Needs torch and transformers, and `pip install nvidia-modelopt`.
"""

import numpy as np
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from quantized import GOLDEN, Stored, write
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

GROUP = 16
EXPERTS = {"gate_up_proj": (3, 16, 2), "down_proj": (3, 8, 3)}  # experts, outputs, and blocks of 32 inputs


def modelopt(layer: torch.nn.Linear) -> Stored:
    packed, scales, global_scale = NVFP4QTensor.quantize(layer.weight, GROUP)
    matrix = packed.dequantize(torch.float32, scale=scales, double_scale=global_scale, block_sizes={-1: GROUP})
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
    return tensors | {"input_scale": torch.ones(())}, matrix


def write_experts() -> None:
    torch.manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    expected = {}
    for leaf, shape in EXPERTS.items():
        name = f"model.layers.0.mlp.experts.{leaf}"
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(100, 140, shape, dtype=torch.uint8)
        bias = torch.randn(shape[:2], dtype=torch.bfloat16)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": bias}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()  # [E, in, out]
    folder = GOLDEN / "gpt-oss-experts"
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "mxfp4"}}\n')
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": GROUP, "ignore": ["lm_head"]}
    write(GOLDEN / "modelopt-nvfp4", modelopt, settings)
    write_experts()
