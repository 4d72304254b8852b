"""Write the beams that transformers finds, on a tiny checkpoint and on SmolLM2, into tests/golden/beams.

Needs torch and transformers 4.55: version 5 has no group beam search. The tests need only what this writes.
"""

import itertools
import random
from typing import Any

import torch
import transformers
from common import GOLDEN_ROOT, write_records

TINY = GOLDEN_ROOT / "llama" / "plain"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTHS_AND_GROUPS = ((4, 1), (6, 3))
DRAWS = 6

CHAT_PROMPTS = ("What is the capital of Italy?", "Write a poem of four verses about a night train.")
SMOLLM2_SETTINGS: tuple[dict[str, Any], ...] = (
    {"length_penalty": 1.0, "early_stopping": False},
    {"length_penalty": 0.5, "early_stopping": True},
    {"num_beam_groups": 2, "diversity_penalty": 1.0},
)


@torch.no_grad()
def record(model: Any, prompt: list[int], eos_ids: list[int], params: dict[str, Any]) -> dict[str, Any]:
    """`params` has the names of `BeamSearchParams`."""
    inputs, shared = torch.tensor([prompt]), dict(params)
    width, max_tokens = shared.pop("beam_width"), shared.pop("max_tokens")
    out = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        eos_token_id=eos_ids,
        pad_token_id=eos_ids[0],
        output_scores=True,
        return_dict_in_generate=True,
        **shared,
    )
    new = out.sequences[:, len(prompt) :]
    logprobs = model(out.sequences).logits[:, len(prompt) - 1 : -1].log_softmax(-1).gather(-1, new[..., None])
    lengths = [next((i + 1 for i, token in enumerate(ids) if token in eos_ids), len(ids)) for ids in new.tolist()]
    return {
        "prompt_token_ids": prompt,
        "eos_ids": eos_ids,
        "params": params,
        "token_ids": [ids[:length].tolist() for ids, length in zip(new, lengths, strict=True)],
        "scores": [round(score, 6) for score in out.sequences_scores.tolist()],
        "logprobs": [round(row[:length].sum().item(), 5) for row, length in zip(logprobs, lengths, strict=True)],
    }


def tiny_records() -> list[dict[str, Any]]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(TINY, torch_dtype=torch.float32)
    draw, records = random.Random(0), []
    grid = itertools.product(WIDTHS_AND_GROUPS, (False, True, "never"), (-0.5, 0.0, 1.0, 2.0), range(DRAWS))
    for (width, groups), early_stopping, length_penalty, _ in grid:
        prompt = draw.choices(range(model.config.vocab_size), k=draw.choice((1, 2, 4, 5, 11, 33, 40)))
        # Likely tokens serve as the EOS, so that beams do end. With groups, transformers reports any EOS as the first.
        likely = model.generate(torch.tensor([prompt]), max_new_tokens=6, min_new_tokens=6, pad_token_id=2)
        eos_ids = draw.sample(likely[0, len(prompt) :].tolist(), 1 if groups > 1 else draw.randint(1, 3))
        params: dict[str, Any] = {"beam_width": width, "max_tokens": draw.choice((1, 3, 4, 6, 9, 14, 20))}
        params |= {"length_penalty": length_penalty, "early_stopping": early_stopping}
        if groups > 1:
            params |= {"num_beam_groups": groups, "diversity_penalty": draw.choice((0.1, 0.5, 2.0))}
        records.append(record(model, prompt, eos_ids, params))
    # Here it matters that only a running beam, and not one that has just ended, keeps the search going.
    records.append(record(model, [1], [39, 18, 35], {"beam_width": 4, "max_tokens": 20}))
    return records


def smollm2_records() -> list[dict[str, Any]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, torch_dtype=torch.float32)
    records = []
    for text, settings in itertools.product(CHAT_PROMPTS, SMOLLM2_SETTINGS):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        records.append(record(model, prompt, [tokenizer.eos_token_id], {"beam_width": 4, "max_tokens": 32} | settings))
    return records


if __name__ == "__main__":
    write_records(GOLDEN_ROOT / "beams" / "tiny.json", {}, records=tiny_records())
    write_records(GOLDEN_ROOT / "beams" / "smollm2.json", {}, records=smollm2_records())
