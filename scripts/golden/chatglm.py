"""Write a tiny random ChatGLM with its publisher's code, and its logits, into tests/golden/.

    python scripts/golden/chatglm.py FOLDER

FOLDER has modeling_chatglm.py and configuration_chatglm.py of THUDM/chatglm3-6b, for families/chatglm, or those of
THUDM/chatglm-6b, for chatglm-6b. Needs torch and transformers. The tests need only what this writes.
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
MASK, GMASK, START = 44, 45, 46
FIRST_SETTINGS: dict[str, Any] = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "num_layers": 2,
    "vocab_size": 48,
    "hidden_size": 32,
    "inner_hidden_size": 48,
    "num_attention_heads": 2,
    "layernorm_epsilon": 0.01,
    "max_sequence_length": 1024,
    "position_encoding_2d": True,
    "mask_token_id": MASK,
    "gmask_token_id": GMASK,
    "bos_token_id": START,
    "eos_token_id": 47,
}


def first_tokens() -> torch.Tensor:
    """A usual prompt, one with two masks inside, and one with both kinds of mask."""
    tokens = torch.randint(MASK, (3, 64))
    tokens[0, [48, 49]] = torch.tensor([GMASK, START])
    tokens[1, [5, 9, 20]] = torch.tensor([MASK, MASK, START])
    tokens[2, [2, 11, 37]] = torch.tensor([MASK, GMASK, START])
    return tokens


@torch.no_grad()
def write(code: Path) -> None:
    sys.path.append(str(code.resolve().parent))
    published = importlib.import_module(f"{code.resolve().name}.modeling_chatglm")
    is_first = hasattr(published.ChatGLMConfig(), "position_encoding_2d")
    settings = FIRST_SETTINGS if is_first else SETTINGS
    torch.manual_seed(0)
    config = published.ChatGLMConfig(**settings, torch_dtype=torch.float32)
    config.max_length = settings.get("seq_length")
    model = published.ChatGLMForConditionalGeneration(config, empty_init=False).float().eval()
    for name, parameter in model.named_parameters():
        parameter.copy_(torch.normal(float("norm" in name), 0.3, parameter.shape).bfloat16())

    folder = GOLDEN_ROOT / ("chatglm-6b" if is_first else "families/chatglm")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    save_file({name: tensor.bfloat16() for name, tensor in model.named_parameters()}, folder / "model.safetensors")
    tokens = first_tokens() if is_first else torch.randint(SETTINGS["padded_vocab_size"], (1, 24))
    np.savez(folder / "expected.npz", tokens=tokens.numpy(), logits=model(tokens, use_cache=False).logits.numpy())


if __name__ == "__main__":
    write(Path(sys.argv[1]))
