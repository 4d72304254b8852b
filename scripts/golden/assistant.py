"""Write tiny random Gemma 4 assistants, and the logits of their first drafts in transformers' assisted generation.

    python scripts/golden/assistant.py

Their targets are in tests/golden/families. Needs torch and transformers. The tests need only what this writes.
"""

import shutil
from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT, randomised
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

PROMPT_LENGTH = 20  # well past the targets' window
STEPS = 3
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
}
FROM_TARGET = (
    *("model_type", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("sliding_window", "rope_parameters", "attention_k_eq_v", "max_position_embeddings"),
)


@torch.no_grad()
def write(name: str, auto: Any, **settings: Any) -> None:
    target = auto.from_pretrained(GOLDEN_ROOT / "families" / name, dtype=torch.float32, attn_implementation="eager")
    theirs = target.config.get_text_config().to_dict()
    global_heads = theirs["per_layer_config"][max(theirs["per_layer_config"])]
    text = {key: theirs[key] for key in FROM_TARGET} | LAYERS | {"per_layer_config": {1: global_heads}}
    torch.manual_seed(0)
    config = AutoConfig.for_model(text_config=text, backbone_hidden_size=theirs["hidden_size"], **settings)
    model = randomised(AutoModelForCausalLM.from_config(config))
    for layer in model.model.layers:
        layer.layer_scalar.uniform_(0.5, 1.0)
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering.copy_(torch.randperm(theirs["vocab_size"]))
    folder = GOLDEN_ROOT / "assistant" / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)

    assistant = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    assistant.generation_config.num_assistant_tokens = STEPS
    logits = []
    assistant.register_forward_hook(lambda _, inputs, output: logits.append(output.logits[0, 0]))
    prompt = torch.randint(4, theirs["vocab_size"], (1, PROMPT_LENGTH))
    text_ids = target.generate(prompt, assistant_model=assistant, do_sample=False, max_new_tokens=10, eos_token_id=None)
    # The first drafts follow the target's own first token.
    np.savez(folder / "expected.npz", tokens=text_ids[0, : PROMPT_LENGTH + 1], logits=torch.stack(logits[:STEPS]))


if __name__ == "__main__":
    clusters = {"use_ordered_embeddings": True, "num_centroids": 12, "centroid_intermediate_top_k": 3}
    write("gemma4_text", AutoModelForCausalLM, model_type="gemma4_assistant", **clusters)
    write("gemma4_unified", AutoModelForImageTextToText, model_type="gemma4_unified_assistant")
