"""Write a tiny random model of one family with transformers, and its logits, into tests/golden/families/NAME.

    python scripts/golden/family.py NAME '{"model_type": "...", "sliding_window": 7}'

The settings should switch on all that is special to the family. Without them, the folder's config.json is used again.
Needs torch and transformers. The tests need only what this writes.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT, SHAPE, randomised
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

LENGTH = 24
VECTORS = 4


@torch.no_grad()
def write(name: str, given: str | None = None) -> None:
    folder = GOLDEN_ROOT / "families" / name
    settings = json.loads(given or (folder / "config.json").read_text())
    if "text_config" in settings:
        settings["text_config"] = SHAPE | settings["text_config"]
    else:
        settings = SHAPE | settings
    auto = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(**{"model_type": name} | settings))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("correction_bias"):
            buffer.normal_(std=0.3)
        elif buffer_name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.0)
    shutil.rmtree(folder, ignore_errors=True)
    for module in randomised(model).modules():
        # Unscaled scores are so sharp that float32's own rounding would fill the tests' tolerance.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight *= module.head_dim**-0.5
    model.to(torch.bfloat16).save_pretrained(folder)

    reloaded = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.randint(SHAPE["vocab_size"], (1, LENGTH))
    np.savez(folder / "expected.npz", tokens=tokens.numpy(), logits=reloaded(tokens).logits.numpy())
    if getattr(reloaded.config, "hidden_size_per_layer_input", 0):
        _write_vectors(folder, reloaded, tokens)


def _write_vectors(folder: Path, model: Any, tokens: torch.Tensor) -> None:
    """With vectors in place of the last tokens, fed as the multimodal model feeds an image's features."""
    vectors = torch.randn(VECTORS, model.config.hidden_size)
    padded = tokens.clone()
    padded[:, -VECTORS:] = model.config.pad_token_id
    embedded = model.get_input_embeddings()(padded)
    embedded[:, -VECTORS:] = vectors
    logits = model(inputs_embeds=embedded, per_layer_inputs=model.model.get_per_layer_inputs(padded)).logits
    np.savez(folder / "vectors.npz", vectors=vectors.numpy(), logits=logits[:, -VECTORS:].numpy())


if __name__ == "__main__":
    write(*sys.argv[1:])
