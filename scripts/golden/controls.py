"""Write what transformers' logits processors give into tests/golden/controls.

Needs torch and transformers. The tests need only what this writes.

processors.json has `histories`, each with a prompt, an output so far and the next logits, and `cases`, each with one
control, its value, and the processed logits for every history. A removed token is `-Infinity`.
smollm2.json has SmolLM2-135M-Instruct's greedy ids in float32, under one control each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from common import GOLDEN_ROOT, greedy, write_records

GOLDEN = GOLDEN_ROOT / "controls"
VOCAB_SIZE = 32
EOS_TOKEN_IDS = [2, 7]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NEW_TOKENS = 40

# Prompts and outputs. Repeats lie inside either, and across the edge between them.
HISTORIES: list[tuple[list[int], list[int]]] = [
    ([5], []),
    ([3, 4, 5, 6, 3, 4, 5], []),
    ([9, 3, 4], [5]),
    ([0, 0, 0], [0, 0]),
    ([1, 8, 9, 10], [11, 8, 9, 12, 8, 9, 10]),
    ([31, 30, 31, 30, 29], [31, 30, 31, 28, 31, 30, 31]),
    ([1, 3, 4, 5, 13, 14, 15, 16, 4, 5, 17, 18], [3, 4, 5, 19, 20, 5, 21, 0, 22, 3, 4, 23, 3, 4, 5]),
    ([8, 9, 10, 24, 25] * 4, [26, 9, 10, 27, 10, 10] * 3 + [9, 10]),
]


def sequence_bias(pairs: list[Any]) -> Any:
    biases: Any = {tuple(ids): bias for ids, bias in pairs}
    return transformers.SequenceBiasLogitsProcessor(biases)


# For each control: its processor, given a value and the prompt's length, and the values to try.
CONTROLS: dict[str, tuple[Callable[[Any, int], Any], list[Any]]] = {
    "temperature": (lambda value, _: transformers.TemperatureLogitsWarper(value), [0.3, 0.8, 1.7]),
    "top_k": (lambda value, _: transformers.TopKLogitsWarper(value), [1, 5, 31]),
    "top_p": (lambda value, _: transformers.TopPLogitsWarper(value), [0.05, 0.6, 0.95]),
    "min_p": (lambda value, _: transformers.MinPLogitsWarper(value), [0.02, 0.3, 1.0]),
    "repetition_penalty": (lambda value, _: transformers.RepetitionPenaltyLogitsProcessor(value), [0.7, 1.2, 2.0]),
    "sequence_bias": (
        lambda value, _: sequence_bias(value),
        [[[[4], 2.5]], [[[0], -100.0], [[17], 0.25], [[31], 100.0]]],
    ),
    "suppress_tokens": (
        lambda value, _: transformers.SuppressTokensLogitsProcessor(value),
        [[0, 31], list(range(1, VOCAB_SIZE, 2)), list(range(1, VOCAB_SIZE))],
    ),
    "min_new_tokens": (
        lambda value, prompt: transformers.MinNewTokensLengthLogitsProcessor(prompt, value, EOS_TOKEN_IDS),
        [1, 7, 8, 20],
    ),
    "no_repeat_ngram_size": (lambda value, _: transformers.NoRepeatNGramLogitsProcessor(value), [1, 2, 3, 4]),
    "bad_words_ids": (
        lambda value, _: transformers.NoBadWordsLogitsProcessor(value),
        [
            [[0], [12]],
            [[5, 6], [5, 1], [10, 11], [0, 0]],
            [[4, 5, 6], [9, 10, 31], [30, 31, 0], [3, 5, 8]],
            [[20], [31, 3], [0, 0, 9], [4, 5, 20], [4, 5, 21]],
        ],
    ),
}

CHAT_PROMPTS = (
    "Write a poem of four verses about a night train.",
    "Count from one to twenty, and say after each number whether it is odd or even.",
    "Write a Python function that merges two sorted lists, and explain it.",
)


def shortest(logits: torch.Tensor) -> list[float]:
    """The fewest digits that read back as the same float32."""
    return [float(str(value)) for value in logits.numpy()]


def write_processors() -> None:
    logits = torch.from_numpy(2 * np.random.default_rng(0).standard_normal((len(HISTORIES), VOCAB_SIZE), np.float32))
    histories = [
        {"prompt": prompt, "output": output, "logits": shortest(row)}
        for (prompt, output), row in zip(HISTORIES, logits, strict=True)
    ]
    cases = []
    for control, (build, values) in CONTROLS.items():
        for value in values:
            rows = [
                build(value, len(prompt))(torch.tensor([prompt + output]), row[None].clone())[0]
                for (prompt, output), row in zip(HISTORIES, logits, strict=True)
            ]
            assert not torch.equal(torch.stack(rows), logits), f"{control}={value} changes nothing"
            cases.append({"control": control, "value": value, "logits": [shortest(row) for row in rows]})
    write_records(GOLDEN / "processors.json", {"eos_token_ids": EOS_TOKEN_IDS}, histories=histories, cases=cases)


def write_smollm2() -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    records = []
    for text in CHAT_PROMPTS:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        ids = chat["input_ids"]
        plain = greedy(model, ids, MAX_NEW_TOKENS)["token_ids"]
        for control, value in [
            ("repetition_penalty", 1.3),
            ("no_repeat_ngram_size", 2),
            ("bad_words_ids", [plain[5:6], plain[12:13]]),
            ("bad_words_ids", [plain[4:7], plain[10:12]]),
        ]:
            output = greedy(model, ids, MAX_NEW_TOKENS, **{control: value})
            assert output["token_ids"] != plain, f"{control}={value} changes nothing for {text!r}"
            records.append({"control": control, "value": value, "prompt": text, "prompt_token_ids": ids, **output})
    write_records(GOLDEN / "smollm2.json", {"model": MODEL, "max_new_tokens": MAX_NEW_TOKENS}, records=records)


if __name__ == "__main__":
    write_processors()
    write_smollm2()
