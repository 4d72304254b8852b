"""Times the engine around the loop, with random weights, a random EAGLE-3 head and simulated acceptance.

`startup` builds an engine with its defaults and warms it up, then times first tokens and serves one long prompt.
`adaptive` compares adaptive speculation with an engine that has no drafter, over batch sizes.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from specjax import LLM, Llama, SamplingParams
from specjax.bench.models import load_target
from specjax.cli.common import keep_compiled_programs
from specjax.decode import Simulated
from specjax.model.eagle import random_eagle

_PROMPT_TOKENS, _MOST_TOKENS, _TOKENS_IN_ALL = 64, 512, 49_152
_ACCEPTANCES = (1.1, 4.0)


def seconds_for(llm: LLM, batch: int, prompt_tokens: int, max_tokens: int) -> float:
    prompts = np.random.default_rng().integers(1000, size=(batch, prompt_tokens)).tolist()
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True))
    return time.perf_counter() - began


def startup(target: Llama, long_prompt: int) -> None:
    misses: list[str] = []
    jax.monitoring.register_event_listener(lambda event, **_: misses.append(event) if "cache_misses" in event else None)
    head, began = random_eagle(target.config, target.dtype), time.perf_counter()
    llm = LLM(target, head, acceptance=Simulated(4.0), gpu_memory_utilization=1.0)
    llm.warm_up()
    print(
        f"start-up: {time.perf_counter() - began:.0f} s, {len(misses)} programs compiled, context {llm.max_model_len}"
    )
    first_tokens(llm, long_prompt)
    print(f"peak memory: {(jax.devices()[0].memory_stats() or {}).get('peak_bytes_in_use', 0) / 2**30:.2f} GiB")


def first_tokens(llm: LLM, long_prompt: int) -> None:
    times = [seconds_for(llm, 1, long_prompt // 8, 1) * 1e3 for _ in range(7)]
    print(
        f"first token of {long_prompt // 8}: {statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})"
    )
    print(f"a prompt of {long_prompt} and 256 tokens: {seconds_for(llm, 1, long_prompt, 256):.2f} s")


def adaptive(target: Llama, batches: list[int]) -> None:
    head, length = random_eagle(target.config, target.dtype), _PROMPT_TOKENS + _MOST_TOKENS

    def engine(acceptance: float | None) -> LLM:
        drafter, rule = (None, "shared-noise") if acceptance is None else (head, Simulated(acceptance))
        room = _TOKENS_IN_ALL + 192 * max(batches)
        return LLM(
            target, drafter, acceptance=rule, max_model_len=length, max_num_seqs=max(batches), kv_cache_tokens=room
        )

    def warm_up(llm: LLM) -> None:
        llm.warm_up(batches)
        llm.release_cache()

    engines = {acceptance: engine(acceptance) for acceptance in (None, *_ACCEPTANCES)}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(warm_up, engines.values()))
    compare(engines, batches)


def compare(engines: dict[float | None, LLM], batches: list[int]) -> None:
    """Each engine starts with no idea of which gear is best, so its trials count."""
    plain = {}
    for acceptance, llm in engines.items():
        seconds_for(llm, 1, _PROMPT_TOKENS, 1)  # takes the cache's memory
        for batch in batches:
            tokens = min(_MOST_TOKENS, _TOKENS_IN_ALL // batch)
            seconds = seconds_for(llm, batch, _PROMPT_TOKENS, tokens) - seconds_for(llm, batch, _PROMPT_TOKENS, 1)
            rate = batch * (tokens - 1) / seconds
            share = rate / plain.setdefault(batch, rate)
            print(f"batch {batch}, tokens a round {acceptance or 'plain'}: {rate:.1f} tokens/s, {share:.3f} of plain")
        llm.release_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["startup", "adaptive"])
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--long-prompt", type=int, default=16_384, help="first tokens are timed at an eighth of this")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    options = parser.parse_args()
    keep_compiled_programs()
    model = load_target(options.model, "auto")
    if options.what == "startup":
        startup(model, options.long_prompt)
    else:
        adaptive(model, options.batch)
