"""Random LoRA adapters in PEFT's files, and the models that they come to when merged."""

import json

import numpy as np
from safetensors.numpy import save_file

from specjax.model.adapters.lora import fused_projections
from specjax.pytree import rebuilt


def write_lora(folder, model, seed, rank=2, scale=0.2):
    """Returns the merged model."""
    random, tensors, merged = np.random.default_rng(seed), {}, rebuilt(model)
    for index, layer in enumerate(merged.layers):
        for path, fused in fused_projections(model.config).items():
            (half, name), updates = path.split("."), []
            for projection, outputs in fused.outputs.items():
                a, b = (
                    scale * random.standard_normal(size, np.float32) for size in ((rank, fused.inputs), (outputs, rank))
                )
                stem = f"base_model.model.model.layers.{index}.{half.replace('attention', 'self_attn')}.{projection}"
                tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
                updates.append(b @ a)
            weight = getattr(getattr(layer, half), name).weight
            weight.set_value(np.asarray(weight[...]) + np.concatenate(updates))
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged
