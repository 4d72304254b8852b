"""SmolLM2-135M drafts for a larger SmolLM2, and the same question is then answered with no drafter."""

import argparse
import sys
import time

from specjax import LLM, SamplingParams
from specjax.cli.common import keep_compiled_programs
from specjax.cli.failures import reported
from specjax.terminal import show

DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(target: str, question: str, max_tokens: int) -> None:
    keep_compiled_programs()
    llm = LLM(target, DRAFTER, adaptive=False, max_model_len=1024, max_num_seqs=1, progress=True)
    prompt = llm.apply_chat_template([{"role": "user", "content": question}])

    print("Compiling. This is slow only the first time.", file=sys.stderr)
    for speculate in (True, False):
        llm.generate([prompt], SamplingParams(temperature=0, max_tokens=2, speculate=speculate))

    show(f"\n> {question}\n")
    began = time.perf_counter()
    for delta in llm.stream(prompt, SamplingParams(temperature=0, max_tokens=max_tokens)):
        show(delta.text or "", end="")
    drafted, drafted_seconds = delta.result, time.perf_counter() - began
    assert drafted is not None

    began = time.perf_counter()
    [plain] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=max_tokens, speculate=False))
    plain_seconds = time.perf_counter() - began

    fast, slow = len(drafted.token_ids) / drafted_seconds, len(plain.token_ids) / plain_seconds
    print(f"\n\nWith the drafter: {fast:6.1f} tokens/s, {drafted.stats.tokens_per_round:.2f} tokens a round")
    print(f"Plain decoding:   {slow:6.1f} tokens/s")
    same = "the same text" if plain.token_ids == drafted.token_ids else "text that differs"
    print(f"{fast / slow:.2f} times the speed, and {same} ({llm.backend} back end).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue, and why are sunsets red?")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--max-tokens", type=int, default=96)
    with reported():
        demo(**vars(parser.parse_args()))
