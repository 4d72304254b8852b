"""How CPU time and peak memory grow at ten times the prompts, their length, and the output's length. Linux only.

The model is tiny and random, so that its arithmetic does not hide a cost of the host's that grows too fast.
"""

import argparse
import dataclasses
import gc
import re
import time
import tracemalloc
from pathlib import Path

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from specjax import LLM, LlamaConfig, SamplingParams, random_model

CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=32,
    intermediate_size=64,
    num_layers=1,
    num_heads=2,
    num_kv_heads=1,
    head_dim=16,
    max_positions=16_384,
)
REPEATS = 3


@dataclasses.dataclass(frozen=True)
class Work:
    prompts: int
    prompt_tokens: int
    output_tokens: int


USUAL = {"prompts": Work(100, 200, 32), "prompt_tokens": Work(4, 1000, 8), "output_tokens": Work(1, 64, 1000)}


def byte_tokenizer() -> PreTrainedTokenizerFast:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def run(llm: LLM, work: Work, random: np.random.Generator) -> None:
    """Each prompt is new, so the prefix cache is written and evicted but never hit. A lone prompt is streamed."""
    letters = random.integers(ord("a"), ord("z") + 1, (work.prompts, work.prompt_tokens), np.uint8)
    prompts = [row.tobytes().decode() for row in letters]
    params = SamplingParams(seed=0, max_tokens=work.output_tokens, stop="a stop that never comes")
    pieces = llm.stream(prompts[0], params) if work.prompts == 1 else llm.generate(prompts, params)
    assert sum(len(piece.token_ids) for piece in pieces) == work.prompts * work.output_tokens


def measure(llm: LLM, work: Work, random: np.random.Generator) -> tuple[float, float, float]:
    """The least CPU seconds of some runs; their peak resident MB; and the peak MB of Python's and NumPy's objects."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far, which is the compiler's
    seconds = []
    for _ in range(REPEATS):
        gc.collect()
        began = time.process_time()
        run(llm, work, random)
        seconds.append(time.process_time() - began)
    [resident] = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    tracemalloc.start()
    run(llm, work, random)
    objects = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), int(resident) * 1024 / 1e6, objects / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sliding-window", type=int, help="With one, attention's work grows only as the tokens do.")
    window, random = parser.parse_args().sliding_window, np.random.default_rng(0)
    model = random_model(CONFIG, "float32")
    llm = LLM(model, "ngram", tokenizer=byte_tokenizer(), adaptive=False, max_num_seqs=4, sliding_window=window)
    llm.warm_up()

    print("| Ten times | CPU seconds | Resident MB | Objects, MB |\n|---|---|---|---|")
    for name, usual in USUAL.items():
        large = dataclasses.replace(usual, **{name: 10 * getattr(usual, name)})
        pairs = zip(measure(llm, usual, random), measure(llm, large, random), strict=True)
        cells = [f"{before:,.4g} to {after:,.4g}: {after / before:.1f} times" for before, after in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
