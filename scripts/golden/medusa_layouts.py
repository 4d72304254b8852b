"""Write tiny random Medusa heads in each layout, and the logits that torch gives for them, into tests/golden/medusa.

Needs torch, transformers and medusa-llm 0.1. The tests need only what this writes.
"""

import json
import shutil
from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT, randomised
from medusa.model.medusa_model import MedusaConfig, ResBlock
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

GOLDEN = GOLDEN_ROOT / "medusa"
WIDTH, VOCABULARY, HEADS, LENGTH = 16, 48, 3, 24
ANCHORS = torch.tensor([14, 15, 21])  # the position of the newest token in three successive rounds
TOKEN_MAP = torch.arange(VOCABULARY - 1, 0, -3)


def make_heads(layers: int, *, outputs: bool = True) -> torch.nn.ModuleList:
    """The `medusa_head` of the reference's model, whose class itself needs a tokenizer from the hub."""
    heads = torch.nn.ModuleList(torch.nn.Sequential(*(ResBlock(WIDTH) for _ in range(layers))) for _ in range(HEADS))
    for head in heads if outputs else ():
        head.append(torch.nn.Linear(WIDTH, VOCABULARY, bias=False))
    return randomised(heads)


def run(heads: torch.nn.ModuleList, final: torch.Tensor) -> torch.Tensor:
    return torch.stack([head(final) for head in heads], dim=1)


def save_for_vllm(name: str, state: dict[str, torch.Tensor], **settings: Any) -> None:
    (GOLDEN / name).mkdir()
    config = {"architectures": ["MedusaModel"], "model_type": "medusa", "hidden_size": WIDTH, "vocab_size": VOCABULARY}
    (GOLDEN / name / "config.json").write_text(json.dumps(config | {"num_heads": HEADS} | settings, indent=2) + "\n")
    save_file(state, GOLDEN / name / "model.safetensors")


def vllm_names(heads: torch.nn.ModuleList, *, bias: bool) -> dict[str, torch.Tensor]:
    state = {}
    for k, (*blocks, output) in enumerate(heads):
        state[f"lm_heads.{k}.weight"] = output.weight
        for j, block in enumerate(blocks):
            state[f"blocks.{k}.layers.{j}.weight"] = block.linear.weight
            if bias:
                state[f"blocks.{k}.layers.{j}.bias"] = block.linear.bias
    return state


def only_mapped(logits: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(~torch.isin(torch.arange(VOCABULARY), TOKEN_MAP), -torch.inf)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(GOLDEN, ignore_errors=True)
    shape: dict[str, Any] = {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    target = randomised(LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, hidden_size=WIDTH, **shape)))
    tokens = torch.randint(VOCABULARY, (LENGTH,))
    final = target.model(tokens[None]).last_hidden_state[0, ANCHORS - 1]
    logits = {}

    target.medusa_head = heads = make_heads(1)
    target.config.update({"medusa_num_heads": HEADS, "medusa_num_layers": 1})
    target.save_pretrained(GOLDEN / "whole-model")
    logits["whole-model"] = run(heads, final)

    heads = make_heads(2)
    # Too few heads, as in the config published for Vicuna.
    MedusaConfig(medusa_num_heads=2, medusa_num_layers=2).save_pretrained(GOLDEN / "heads-only")
    torch.save(heads.state_dict(), GOLDEN / "heads-only" / "medusa_lm_head.pt")
    logits["heads-only"] = run(heads, final)

    heads = make_heads(1, outputs=False)
    MedusaConfig(medusa_num_heads=HEADS, version="2").save_pretrained(GOLDEN / "legacy")
    save_file(heads.state_dict(), GOLDEN / "legacy" / "medusa_lm_head.safetensors")
    logits["legacy"] = target.lm_head(run(heads, final))

    heads = make_heads(2)
    for head in heads:
        for block in head[:-1]:
            block.linear.bias.zero_()
    save_for_vllm("vllm", vllm_names(heads, bias=False), num_hidden_layers=2)
    logits["vllm"] = run(heads, final)

    heads = make_heads(1)
    state = vllm_names(heads, bias=True)
    state |= {name: state[name][TOKEN_MAP] for name in state if name.startswith("lm_heads")} | {"token_map": TOKEN_MAP}
    settings: dict[str, Any] = {"num_hidden_layers": 1, "medusa_fc_bias": True, "truncated_vocab_size": len(TOKEN_MAP)}
    save_for_vllm("vllm-truncated", state, **settings)
    logits["vllm-truncated"] = only_mapped(run(heads, final))

    for head in heads:
        head[-1] = heads[0][-1]
    state = vllm_names(heads, bias=True)
    state = {f"medusa_heads.{name}": state[name] for name in state if name.startswith(("blocks", "lm_heads.0"))}
    save_for_vllm("vllm-shared", state | {"token_map": TOKEN_MAP}, **settings, original_lm_head=True, logit_scale=0.5)
    logits["vllm-shared"] = only_mapped(0.5 * run(heads, final))

    np.savez(GOLDEN / "expected.npz", tokens=tokens, anchors=ANCHORS, **logits)


if __name__ == "__main__":
    main()
