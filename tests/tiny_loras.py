"""Random LoRA adapters in PEFT's files, and the models that they come to when merged."""

import json

import numpy as np
from safetensors.numpy import save_file

from specjax.model.adapters.lora import adaptable_layers
from specjax.model.layers.linear import linears
from specjax.pytree import rebuilt


def write_lora(folder, model, seed, rank=2, scale=0.2):
    """Returns the merged model."""
    random, tensors, merged = np.random.default_rng(seed), {}, rebuilt(model)
    modules = dict(linears(merged))
    for path, layer in adaptable_layers(model).items():
        updates = []
        for name, outputs in layer.modules.items():
            a = scale * random.standard_normal((rank, layer.spec.inputs), np.float32)
            b = scale * random.standard_normal((outputs.stop - outputs.start, rank), np.float32)
            tensors |= {
                f"base_model.model.model.{name}.lora_A.weight": a,
                f"base_model.model.model.{name}.lora_B.weight": b,
            }
            updates.append(b @ a)
        weight = modules[path].weight
        weight.set_value(np.asarray(weight[...]) + np.concatenate(updates))
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged
