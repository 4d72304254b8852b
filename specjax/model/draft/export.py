"""Writing networks as Hugging Face folders, in the layouts that SGLang and vLLM read."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors.numpy import save

from specjax.atomic import write_atomically
from specjax.checkpoint import files
from specjax.checkpoint.integrity import TENSORS_KEY, tensors_checksum
from specjax.checkpoint.tensor import Tensor
from specjax.model.draft.eagle import EagleHead
from specjax.model.draft.eagle_loader import eagle_names
from specjax.model.draft.layers_config import layers_to_json
from specjax.model.draft.medusa import MedusaHeads
from specjax.model.draft.medusa_loader import medusa_names
from specjax.model.families.llama import Llama, LlamaConfig
from specjax.model.layers.linear import linears
from specjax.model.weight_map import Names


def export_eagle3(head: EagleHead, folder: Path) -> None:
    """SpecForge's layout, for a head with its own output, a final norm and none of the later variants."""
    config, layers = head.config, head.config.layers
    assert config.taps is not None and config.draft_vocab_size is not None
    tensors = _named_tensors(head, eagle_names(config))
    offsets = tensors.get("d2t", np.zeros(config.draft_vocab_size)).astype(np.int64)
    tensors |= {"d2t": offsets, "t2d": np.isin(np.arange(layers.vocab_size), np.arange(len(offsets)) + offsets)}
    settings = layers_to_json(layers) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": config.draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": config.taps,
    }
    if min(config.taps) > 0:  # SGLang numbers layers' outputs, and so has no name for the embedding
        outputs = [tap - 1 for tap in config.taps]
        settings["eagle_config"] = {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": outputs}
    _write_folder(folder, settings | {"torch_dtype": head.dtype.name}, tensors)


def export_medusa(heads: MedusaHeads, folder: Path) -> None:
    """vLLM's layout, for heads with outputs of their own."""
    config = heads.config
    settings = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "truncated_vocab_size": config.draft_vocab_size or config.vocab_size,
        "num_heads": config.num_heads,
        "num_hidden_layers": config.num_layers,
        "medusa_fc_bias": config.bias,
        "medusa_choices": config.choices,
        "torch_dtype": heads.heads[0].layers[0].weight.dtype.name,
    }
    _write_folder(folder, settings, _named_tensors(heads, medusa_names(config)))


def export_llama(model: Llama, folder: Path) -> None:
    config = model.config
    assert isinstance(config, LlamaConfig)
    settings = layers_to_json(config) | {"eos_token_id": config.eos_token_ids}
    _write_folder(folder, settings, _named_tensors(model, model.weight_map.names(config.num_layers)))


def _named_tensors(module: nnx.Module, names: Names) -> dict[str, np.ndarray]:
    """The reverse of `Layout.load`."""
    specs = {path: linear.spec for path, linear in linears(module)}
    tensors: dict[str, np.ndarray] = {}
    for path, variable in nnx.to_flat_state(nnx.state(module)):
        parts = names[".".join(map(str, path))]
        pieces = [np.asarray(variable.get_value())]
        if len(parts) > 1:
            sizes = [part.size for part in specs[".".join(map(str, path[:-1]))].parts]
            pieces = np.split(pieces[0], np.cumsum(sizes[:-1]))
        tensors |= dict(zip(parts, map(np.ascontiguousarray, pieces), strict=True))
    return tensors


def _write_folder(folder: Path, settings: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """The settings go last, so a folder that has them is whole."""
    stored = {name: Tensor(array.shape, array.dtype, array.__getitem__) for name, array in tensors.items()}
    metadata = {"format": "pt", TENSORS_KEY: tensors_checksum(stored)}
    write_atomically(folder / "model.safetensors", save(tensors, metadata=metadata))
    write_atomically(folder / files.CONFIG, json.dumps(settings | {files.FORMAT_KEY: files.FORMAT}, indent=2).encode())
