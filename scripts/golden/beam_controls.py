"""Write the beams that transformers finds under its logits processors and stopping criteria into tests/golden/beams.

Needs torch and transformers 5. The tests need only what this writes.
"""

import random
from typing import Any

import torch
import transformers
from common import GOLDEN_ROOT, write_records

TINY = GOLDEN_ROOT / "llama" / "plain"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_SEARCHES = 60
SMOLLM2_SEARCHES: tuple[tuple[str, dict[str, Any]], ...] = (
    ("The capital of France is", {"stop": ["."]}),
    ("Once upon a time", {"stop": ["ttle gi", ", who", "\n"], "length_penalty": 0.5}),
    ("def fibonacci(n):", {"stop": ["return n"], "early_stopping": True}),
    ("The cat sat on the mat. The cat", {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "min_tokens": 8}),
)


class Ends(transformers.StoppingCriteria):
    """Notes how long each sequence was when one of these criteria ended it, which padding would hide."""

    def __init__(self, criteria: list[Any]) -> None:
        self.criteria = transformers.StoppingCriteriaList(criteria)
        self.ended: set[tuple[int, ...]] = set()

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        stops = self.criteria(input_ids, scores)
        self.ended.update(map(tuple, input_ids[stops].tolist()))
        return stops


def ends_with(sequence: list[int], start: int) -> Any:
    def criterion(input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return torch.tensor([ids[start:][-len(sequence) :] == sequence for ids in input_ids.tolist()])

    return criterion


@torch.no_grad()
def record(model: Any, prompt: list[int], eos: int, params: dict[str, Any], tokenizer: Any = None) -> dict[str, Any]:
    """`params` has the names of `BeamSearchParams`."""
    settings = dict(params)
    width = settings.pop("beam_width")
    criteria = [ends_with(sequence, len(prompt)) for sequence in settings.pop("stop_token_sequences", ())]
    if stops := settings.pop("stop", None):
        criteria.append(transformers.StopStringCriteria(tokenizer, stops))
    if bias := settings.pop("logit_bias", None):
        settings["sequence_bias"] = [[[token], amount] for token, amount in bias]
    ends = Ends([transformers.EosTokenCriteria(eos), *criteria])
    inputs = torch.tensor([prompt])
    out = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=settings.pop("max_tokens"),
        min_new_tokens=settings.pop("min_tokens", None),
        bad_words_ids=settings.pop("bad_words", None),
        stopping_criteria=transformers.StoppingCriteriaList([ends]),
        eos_token_id=eos,
        pad_token_id=eos,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    lengths = (out.beam_indices >= 0).sum(dim=1).tolist()
    beams = [ids[: len(prompt) + length] for ids, length in zip(out.sequences.tolist(), lengths, strict=True)]
    logprobs = []
    for ids in beams:
        scores = model(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        logprobs.append([round(row[token].item(), 5) for row, token in zip(scores, ids[len(prompt) :], strict=True)])
    return {
        "prompt_token_ids": prompt,
        "eos_ids": [eos],
        "params": params,
        "token_ids": [ids[len(prompt) :] for ids in beams],
        "scores": [round(score, 6) for score in out.sequences_scores.tolist()],
        "token_logprobs": logprobs,
        "finish_reasons": ["stop" if tuple(ids) in ends.ended else "length" for ids in beams],
    }


def tiny_records() -> list[dict[str, Any]]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.float32)
    draw = random.Random(0)
    records = []
    for _ in range(TINY_SEARCHES):
        prompt = draw.choices(range(model.config.vocab_size), k=draw.choice((2, 5, 11, 33)))
        params: dict[str, Any] = {"beam_width": draw.choice((2, 3, 4)), "max_tokens": draw.choice((8, 14, 20))}
        # The controls are made of tokens that the search would choose, so that they matter.
        likely = record(model, prompt, 2, params | {"min_tokens": params["max_tokens"]})["token_ids"][0]
        eos = draw.choice(likely[:6])
        others = [token for token in likely if token not in (eos, 0)] or [3 + (eos == 3)]
        at = draw.randrange(6)
        controls = {
            "repetition_penalty": draw.choice((0.8, 1.3, 2.0)),
            "no_repeat_ngram_size": draw.choice((1, 2, 3)),
            "min_tokens": draw.choice((3, 7)),
            "bad_words": [[draw.choice(others)], likely[at : at + 2]],
            "logit_bias": [[draw.choice(others), draw.choice((-1.0, 0.5))]],
            "stop_token_sequences": [likely[at + 1 : at + 3]],
        }
        params |= dict(draw.sample(list(controls.items()), draw.randint(1, 3)))
        if "stop_token_sequences" in params:
            params.pop("min_tokens", None)  # transformers holds only the EOS back
        params |= {
            "length_penalty": draw.choice((0.0, 1.0, 2.0)),
            "early_stopping": draw.choice((False, True, "never")),
        }
        records.append(record(model, prompt, eos, params))
    return records


def smollm2_records() -> list[dict[str, Any]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    shared = {"beam_width": 4, "max_tokens": 24}
    return [
        record(model, tokenizer.encode(text), tokenizer.eos_token_id, shared | settings, tokenizer)
        for text, settings in SMOLLM2_SEARCHES
    ]


if __name__ == "__main__":
    write_records(GOLDEN_ROOT / "beams" / "tiny_controls.json", {}, records=tiny_records())
    write_records(GOLDEN_ROOT / "beams" / "smollm2_controls.json", {}, records=smollm2_records())
