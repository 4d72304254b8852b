"""Write LoRA adapters for a golden checkpoint with PEFT, and the logits it gives with each, into tests/golden/lora.

Needs torch, transformers and peft.
"""

from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

BASE = GOLDEN_ROOT / "llama" / "qwen2"
CASES: dict[str, dict[str, Any]] = {
    "all-linear": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"},
    "patterns": {
        "r": 2,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "rank_pattern": {"v_proj": 3},
        "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 1},
    },
}


@torch.no_grad()
def write_case(name: str, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model, folder = get_peft_model(base, LoraConfig(init_lora_weights=False, **settings)), GOLDEN_ROOT / "lora" / name
    model.peft_config["default"].base_model_name_or_path = BASE.name
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    tokens = torch.from_numpy(np.load(BASE / "expected.npz")["tokens"])
    np.save(folder / "logits.npy", model(tokens).logits.numpy())


if __name__ == "__main__":
    for case, recipe in CASES.items():
        write_case(case, recipe)
