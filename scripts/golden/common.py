"""What the scripts that write golden files share. Needs torch and transformers."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

GOLDEN_ROOT = Path(__file__).parents[2] / "tests" / "golden"
SHAPE: dict[str, Any] = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# With heads of 16, these keep some frequencies, slow some and blend the rest.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def randomised(module: torch.nn.Module) -> Any:
    """Libraries start norms at one, and biases and some matrices at zero, which would hide one that was not loaded."""
    for name, parameter in module.named_parameters():
        scales_by_itself = "norm" in name and bool(parameter.any())  # and not by one plus itself
        parameter.normal_(mean=float(scales_by_itself), std=0.3)
    return module.eval()


def greedy(model: Any, prompt_ids: list[int], max_new_tokens: int, **settings: Any) -> dict[str, Any]:
    """The new ids, and the smallest gap between the two best scores, which says how much rounding they can bear."""
    inputs = torch.tensor([prompt_ids])
    out = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        max_new_tokens=max_new_tokens,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    best, second = torch.cat(out.scores).topk(2).values.T
    return {
        "token_ids": out.sequences[0, len(prompt_ids) :].tolist(),
        "min_margin": round((best - second).min().item(), 6),
    }


def write_records(path: Path, header: dict[str, Any], **tables: list[dict[str, Any]]) -> None:
    """JSON with one record to a line."""
    header = {"transformers": transformers.__version__, **header}
    fields = [f'"{key}":{json.dumps(value)}' for key, value in header.items()]
    for key, records in tables.items():
        lines = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records)
        fields.append(f'"{key}":[\n{lines}\n]')
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{{{','.join(fields)}}}\n")
