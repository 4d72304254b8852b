"""Write a tiny random ChatGLM3 with its publisher's code, and its logits, into tests/golden/families/chatglm.

    python scripts/golden/chatglm.py FOLDER

FOLDER has modeling_chatglm.py and configuration_chatglm.py of THUDM/chatglm3-6b. Needs torch and transformers. The
tests need only what this writes.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT
from safetensors.torch import save_file

SETTINGS: dict[str, Any] = {
    "_name_or_path": "chatglm3",
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "num_layers": 2,
    "padded_vocab_size": 48,
    "hidden_size": 32,
    "ffn_hidden_size": 32,
    "kv_channels": 16,
    "num_attention_heads": 4,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "original_rope": True,
    "layernorm_epsilon": 0.01,
    "seq_length": 512,
    "eos_token_id": 2,
}


@torch.no_grad()
def write(code: Path) -> None:
    sys.path.append(str(code.resolve().parent))
    published = importlib.import_module(f"{code.resolve().name}.modeling_chatglm")
    torch.manual_seed(0)
    config = published.ChatGLMConfig(**SETTINGS, torch_dtype=torch.float32)
    config.max_length = config.seq_length
    model = published.ChatGLMForConditionalGeneration(config, empty_init=False).eval()
    for name, parameter in model.named_parameters():
        parameter.copy_(torch.normal(float("norm" in name), 0.3, parameter.shape).bfloat16())

    folder = GOLDEN_ROOT / "families" / "chatglm"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS, indent=2) + "\n")
    save_file({name: tensor.bfloat16() for name, tensor in model.named_parameters()}, folder / "model.safetensors")
    tokens = torch.randint(SETTINGS["padded_vocab_size"], (1, 24))
    np.savez(folder / "expected.npz", tokens=tokens.numpy(), logits=model(tokens, use_cache=False).logits.numpy())


if __name__ == "__main__":
    write(Path(sys.argv[1]))
