"""Times the engine around the loop, with random weights, a random EAGLE-3 head and simulated acceptance.

`startup` builds an engine with its defaults and warms it up, then times first tokens and serves one long prompt.
`serving` compares adaptive speculation with an engine that has no drafter, and streams over HTTP with the bare loop.
"""

import argparse
import functools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from specjax import LLM, Llama, SamplingParams, load_drafter
from specjax.bench.loop import Loop, Sampled
from specjax.bench.models import load_target
from specjax.bench.timing import Compiler
from specjax.cli.common import keep_compiled_programs
from specjax.decode import Simulated
from specjax.model.eagle import random_eagle
from specjax.serve.server import serve
from specjax.serve.settings import ServerSettings

_PROMPT_TOKENS, _MOST_TOKENS, _TOKENS_IN_ALL = 64, 1024, 65_536
_LOW, _HIGH = 1.1, 4.0


def decode(llm: LLM, batch: int, prompt_tokens: int, max_tokens: int) -> float:
    """The seconds that it takes."""
    prompts = np.random.default_rng().integers(256, size=(batch, prompt_tokens)).tolist()
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True))
    return time.perf_counter() - began


def startup(target: Llama, long_prompt: int) -> None:
    misses: list[str] = []
    jax.monitoring.register_event_listener(lambda event, **_: misses.append(event) if "cache_misses" in event else None)
    head, began = random_eagle(target.config, target.dtype), time.perf_counter()
    llm = LLM(target, head, acceptance=Simulated(_HIGH), gpu_memory_utilization=1.0)
    for name, sizes in (("batch 1", [1]), ("every batch", None)):
        llm.warm_up(sizes)
        print(f"ready for {name} after {time.perf_counter() - began:.0f} s, with {len(misses)} programs compiled")
    first_tokens(llm, long_prompt)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    print(f"context {llm.max_model_len}, peak memory {peak / 2**30:.2f} GiB")


def first_tokens(llm: LLM, long_prompt: int) -> None:
    times = [decode(llm, 1, long_prompt // 8, 1) * 1e3 for _ in range(7)]
    print(f"first token of {long_prompt // 8}: {statistics.median(times):.1f} ms, {min(times):.1f} to {max(times):.1f}")
    print(f"a prompt of {long_prompt} and 256 tokens: {decode(llm, 1, long_prompt, 256):.2f} s")


def serving(target: Llama, batches: list[int]) -> None:
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(target.config.vocab_size)}, "w0"))
    engine = functools.partial(
        LLM,
        target,
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=words),
        max_model_len=_PROMPT_TOKENS + _MOST_TOKENS,
        max_num_seqs=max(batches),
        kv_cache_tokens=_TOKENS_IN_ALL + 192 * max(batches),
    )
    eagle = load_drafter(random_eagle(target.config, target.dtype), target)
    plain, fixed = engine(), engine(eagle, acceptance=Simulated(_HIGH), adaptive=False)
    adaptive = {f"{tokens} tokens a round": engine(eagle, acceptance=Simulated(tokens)) for tokens in (_LOW, _HIGH)}
    streams = [("plain", plain, 1), ("plain", plain, min(64, max(batches))), ("EAGLE-3", fixed, 1)]

    def warm_up(llm: LLM) -> None:
        llm.warm_up([1] if llm is fixed else batches)
        llm.release_cache()

    def bare_loop(llm: LLM, batch: int) -> Loop:
        prompts = np.ones((batch, _MOST_TOKENS // 2), np.int32)  # about the mean context of a stream
        return Loop(compiler, llm._runner.decoder, prompts, real_prefill=False, profile=False)

    with Compiler() as compiler:
        # Two at a time, as each takes its cache's memory meanwhile.
        turns = [compiler.submit(list, map(warm_up, each)) for each in ([*adaptive.values()], [plain])]  # type: ignore[arg-type]
        loops = [bare_loop(llm, batch) for _, llm, batch in streams]
    for turn in turns:
        turn.result()
    warm_up(fixed)

    compare({"plain": plain} | adaptive, batches)
    for (name, llm, batch), loop in zip(streams, loops, strict=True):
        timing, tokens, _ = loop.time(Sampled(), 1)
        row, bare_ms = while_serving(llm, functools.partial(load, batch)), timing.seconds / tokens * 1e3
        print(
            f"HTTP, {name}, batch {batch}: {bare_ms / row['per_token_ms_p50']:.3f} of the bare loop's {bare_ms:.3f} ms"
        )
        print("   ", {key: round(value, 2) for key, value in row.items() if key.endswith(("p50", "p99", "per_s"))})


def compare(engines: dict[str, LLM], batches: list[int]) -> None:
    """Prefill is left out. Each engine starts with no idea of which gear is best, so its trials count."""
    plain: dict[int, float] = {}
    for name, llm in engines.items():
        decode(llm, 1, _PROMPT_TOKENS, 1)  # takes the cache's memory
        for batch in batches:
            tokens = min(_MOST_TOKENS // 2, _TOKENS_IN_ALL // batch)
            rate = (
                batch
                * (tokens - 1)
                / (decode(llm, batch, _PROMPT_TOKENS, tokens) - decode(llm, batch, _PROMPT_TOKENS, 1))
            )
            print(f"batch {batch}, {name}: {rate:.1f} tokens/s, {rate / plain.setdefault(batch, rate):.3f} of plain")
        llm.release_cache()


def while_serving[T](llm: LLM, client: Callable[[int], T]) -> T:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, found = free.getsockname()[1], []

    def run() -> None:
        try:
            time.sleep(1)  # for the server to start listening
            found.append(client(port))
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    decode(llm, 1, _PROMPT_TOKENS, 1)
    threading.Thread(target=run).start()
    serve(llm, ServerSettings(served_model_name="random", port=port))
    llm.release_cache()
    return found[0]


def load(batch: int, port: int) -> dict[str, float]:
    sizes = {"concurrency": batch, "requests": batch, "context": _PROMPT_TOKENS, "max-tokens": _MOST_TOKENS}
    with tempfile.TemporaryDirectory() as out:
        options = [f"--{name}={value}" for name, value in (sizes | {"out": out}).items()]
        command = [sys.executable, "-m", "specjax", "bench", "serve", f"http://127.0.0.1:{port}", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(next(Path(out).glob("*.json")).read_text())["tables"]["serve"][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["startup", "serving"])
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--long-prompt", type=int, default=16_384, help="first tokens are timed at an eighth of this")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    options = parser.parse_args()
    keep_compiled_programs()
    model = load_target(options.model, "auto")
    if options.what == "startup":
        startup(model, options.long_prompt)
    else:
        serving(model, options.batch)
