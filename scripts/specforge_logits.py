"""Load an exported EAGLE-3 head in SpecForge, and save its logits for three steps: TARGET DRAFTER OUT.npz

Needs torch, transformers 5 and specforge 0.2.0, and not specjax. tests/train/test_oracle.py runs it.
"""

import sys

import numpy as np
import torch
from safetensors.torch import load_file
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from transformers import LlamaConfig, LlamaForCausalLM

LENGTH, STEPS = 20, 3


@torch.no_grad()
def main(source: str, drafter: str, out: str) -> None:
    target = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = LlamaConfig.from_pretrained(drafter)
    # Not `from_pretrained`, which under transformers 5 leaves the head's rotary tables unset.
    head = LlamaForCausalLMEagle3(config).eval()
    embedding = {"embed_tokens.weight": target.model.embed_tokens.weight}
    head.load_state_dict(load_file(f"{drafter}/model.safetensors") | embedding, strict=True)

    torch.manual_seed(0)
    tokens, logits = torch.randint(config.vocab_size, (1, LENGTH)), []
    hidden = target(tokens[:, :-STEPS], output_hidden_states=True).hidden_states
    outputs = config.eagle_config["eagle_aux_hidden_state_layer_ids"]
    states = head.project_hidden_states(torch.cat([hidden[layer + 1] for layer in outputs], dim=-1))
    for count in range(LENGTH - STEPS, LENGTH):
        embedded = head.embed_input_ids(tokens[:, 1 : count + 1])
        newest = head.backbone(embedded, states, None, None, torch.arange(count)[None])[:, -1:]
        logits.append(head.compute_logits(newest)[0, 0])
        states = torch.cat([states, newest], dim=1)
    np.savez(out, tokens=tokens, logits=torch.stack(logits), token_ids=head.t2d.nonzero()[:, 0])


if __name__ == "__main__":
    main(*sys.argv[1:])
