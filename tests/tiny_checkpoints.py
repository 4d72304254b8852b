"""Checkpoint folders with a tokenizer, for the commands."""

import json
from pathlib import Path

from safetensors.numpy import save_file

from specjax.checkpoint.folder import open_checkpoint
from tests.tiny_tokenizers import byte_level

GOLDEN = Path(__file__).parent / "golden" / "llama"


def with_tokenizer(source, folder, **settings):
    """A golden checkpoint, with its vocabulary repeated until a tokenizer fits."""
    checkpoint = open_checkpoint(source)
    rows = [row % checkpoint.config["vocab_size"] for row in range(320)]
    tensors = {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
    tensors |= {name: tensors[name][rows] for name in tensors if "embed_tokens" in name or "lm_head" in name}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"vocab_size": 320} | settings))
    byte_level().save_pretrained(folder)
    return folder
