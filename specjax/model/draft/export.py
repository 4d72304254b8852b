"""Writing drafters as Hugging Face folders, in the layouts that SGLang and vLLM read."""

from pathlib import Path

import numpy as np

from specjax.model.draft.dflash import DFlashNetwork, Sight
from specjax.model.draft.dflash_loader import dflash_names
from specjax.model.draft.eagle import EagleHead
from specjax.model.draft.eagle_loader import eagle_names
from specjax.model.draft.layers_config import layers_to_json
from specjax.model.draft.medusa import MedusaHeads
from specjax.model.draft.medusa_loader import medusa_names
from specjax.model.loading.tensors import named_tensors, write_folder


def export_eagle3(head: EagleHead, folder: Path) -> None:
    """SpecForge's layout, for a head with its own output, a final norm and none of the later variants."""
    config, layers = head.config, head.config.layers
    assert config.taps is not None and config.draft_vocab_size is not None
    tensors = named_tensors(head, eagle_names(config))
    tensors |= _vocabulary_maps(tensors.get("d2t", np.zeros(config.draft_vocab_size)), layers.vocab_size)
    settings = layers_to_json(layers) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": config.draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": config.taps,
    }
    if min(config.taps) > 0:  # SGLang numbers layers' outputs, and so has no name for the embedding
        outputs = [tap - 1 for tap in config.taps]
        settings["eagle_config"] = {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": outputs}
    write_folder(folder, settings | {"torch_dtype": head.dtype.name}, tensors)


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
    write_folder(folder, settings, named_tensors(heads, medusa_names(config)))


def export_dflash(network: DFlashNetwork, folder: Path) -> None:
    """z-lab's layout for DFlash and DeepSpec's for DSpark, for full attention and with no scale or cap.

    The network must be without `context_kv`, which is only a copy.
    """
    config = network.config
    assert set(config.sights) == {Sight()} and config.convolution is None and min(config.taps) > 0
    tensors = named_tensors(network, dflash_names(config))
    block = {"mask_token_id": config.mask_token_id, "target_layer_ids": [tap - 1 for tap in config.taps]}
    settings = layers_to_json(config.layers) | {
        "architectures": ["DFlashDraftModel"],
        "block_size": config.block_size,
        "num_target_layers": config.target_layers,
        "layer_types": ["full_attention"] * config.layers.num_layers,
        "sample_from_anchor": config.first_slot_drafts,
        "torch_dtype": network.dtype.name,
    }
    if config.successors is None:
        settings["dflash_config"] = block
    else:
        settings |= block | {
            "architectures": ["Qwen3DSparkModel"],
            "markov_rank": config.successors.rank,
            "markov_head_type": config.successors.kind,
            "enable_confidence_head": False,
        }
    if config.draft_vocab_size:
        settings["draft_vocab_size"] = config.draft_vocab_size
        tensors |= _vocabulary_maps(tensors["d2t"], config.layers.vocab_size)
    write_folder(folder, settings, tensors)


def _vocabulary_maps(offsets: np.ndarray, vocab_size: int) -> dict[str, np.ndarray]:
    offsets = offsets.astype(np.int64)
    return {"d2t": offsets, "t2d": np.isin(np.arange(vocab_size), np.arange(len(offsets)) + offsets)}
