"""Write MTP heads for the tiny models in tests/golden/families, and their logits, into tests/golden/mtp.

transformers has the head's parts, but loads no head of these families. So its `MtpLayer` is built around their own
layers, and saved under the names that vLLM reads. Needs torch and transformers.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT, randomised
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

QWEN = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers",
}
NEMOTRON = {name: f"layers.0.{name}" for name in QWEN} | {
    "post_norm": "layers.1.final_layernorm",
    "mtp_block": "layers",
}
HEADS = {
    "qwen3_5_text": (QWEN, ["full_attention"]),
    "qwen3_5_moe_text": (QWEN, ["full_attention"]),
    "nemotron_h": (NEMOTRON, ["full_attention", "moe"]),
}


class Layers(torch.nn.ModuleList):
    def forward(self, states: torch.Tensor, position_embeddings: Any, **options: Any) -> torch.Tensor:
        if position_embeddings is not None:
            options["position_embeddings"] = position_embeddings
        for layer in self:
            states = layer(states, **options)
        return states


def layers_like(layer: torch.nn.Module) -> Callable[[Any, int], Layers]:
    return lambda config, _: Layers(type(layer)(config, index) for index in range(len(config.layer_types)))


def stored(head: torch.nn.Module, names: dict[str, str]) -> dict[str, torch.Tensor]:
    """Published heads have a tensor for each expert, even beside a model that has them fused."""
    tensors = {}
    for name, tensor in head.state_dict().items():
        module, rest = name.split(".", 1)
        prefix, _, leaf = f"mtp.{names[module]}.{rest}".rpartition(".")
        if not prefix.endswith(".experts"):
            tensors[f"{prefix}.{leaf}"] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for number, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{number}.{part}.weight"] = rows
    return {name: tensor.to(torch.bfloat16).contiguous() for name, tensor in tensors.items()}


@torch.no_grad()
def write(name: str, names: dict[str, str], layer_types: list[str]) -> None:
    folder = GOLDEN_ROOT / "families" / name
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    base = model.get_decoder()
    config = copy.deepcopy(model.config)
    config.layer_types = layer_types
    config.rms_norm_eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
    norm = base.norm if hasattr(base, "norm") else base.norm_f
    torch.manual_seed(0)
    head = randomised(MtpLayer(config, layers_like(base.layers[0]), type(norm), 0)).to(torch.bfloat16).float()

    tokens = torch.tensor(np.load(folder / "expected.npz")["tokens"])
    states = base(tokens).last_hidden_state
    logits = []
    for step in (1, 2):  # the second takes the first one's states, as a draft does
        embedded = model.get_input_embeddings()(tokens[:, step:])
        length = embedded.shape[1]
        positions = torch.arange(length)[None]
        turns = base.rotary_emb(embedded, positions) if hasattr(base, "rotary_emb") else None
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        states = head(embedded, states[:, :length], turns, mask, positions, None)
        logits.append(model.lm_head(states).numpy())

    out = GOLDEN_ROOT / "mtp" / name
    out.mkdir(parents=True, exist_ok=True)
    save_file(stored(head, names), out / "head.safetensors")
    np.savez(out / "expected.npz", tokens=tokens.numpy(), first=logits[0], second=logits[1])


if __name__ == "__main__":
    for family, description in HEADS.items():
        write(family, *description)
