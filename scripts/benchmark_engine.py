"""Times the engine around the loop, with random weights, a random EAGLE-3 head and simulated acceptance.

`long` serves one prompt that fills the context, and gives the peak memory.
`adaptive` compares adaptive speculation with an engine that has no drafter.
`http` and `http-eagle` compare streaming through the server with the bare loop.
"""

import argparse
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from specjax import LLM, SamplingParams, load_drafter
from specjax.bench.measure.loop import Loop, Sampled
from specjax.bench.measure.machine import peak_memory_gb
from specjax.bench.measure.timing import Compiler
from specjax.bench.workloads.models import load_target
from specjax.cli.common import keep_compiled_programs
from specjax.decode import Drafter, Simulated
from specjax.model import Target
from specjax.model.draft.eagle import random_eagle
from specjax.serve.server import serve
from specjax.serve.settings import ServerSettings

_PROMPT_TOKENS, _ADAPTIVE_TOKENS, _STREAM_TOKENS, _TOKENS_IN_ALL = 64, 512, 1024, 65_536
_LOW, _MIDDLE, _HIGH = 1.1, 2.0, 4.0


def decode(llm: LLM, batch: int, prompt_tokens: int, max_tokens: int) -> float:
    """The seconds that it takes."""
    prompts = np.random.default_rng().integers(256, size=(batch, prompt_tokens)).tolist()
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True))
    return time.perf_counter() - began


def long(target: Target) -> None:
    length = target.config.max_positions
    sizes: dict[str, Any] = {"max_model_len": length, "max_num_seqs": 1, "kv_cache_tokens": length + 128}
    llm = LLM(target, eagle_for(target), acceptance=Simulated(_HIGH), adaptive=False, **sizes)
    llm.warm_up()
    print(f"a prompt of {length - 128} and 128 tokens: {decode(llm, 1, length - 128, 128):.1f} s")
    print(f"peak memory {peak_memory_gb() or 0:.1f} GB")


def engine(target: Target, drafter: Drafter | None, batches: list[int], tokens: int, **options: Any) -> LLM:
    """Warm for these batches, and with its cache's memory given back."""
    length, rows = _PROMPT_TOKENS + tokens, max(batches)
    room = max(batch * (min(length, _TOKENS_IN_ALL // batch) + 3 * _PROMPT_TOKENS) for batch in batches)
    llm = LLM(target, drafter, max_model_len=length, max_num_seqs=rows, kv_cache_tokens=room, **options)
    llm.warm_up(batches)
    llm.release_cache()
    return llm


def eagle_for(target: Target) -> Drafter:
    return load_drafter(random_eagle(target.config, target.dtype), target)


def adaptive(target: Target, batches: list[int]) -> None:
    eagle, engines = eagle_for(target), {"plain": engine(target, None, batches, _ADAPTIVE_TOKENS)}
    for tokens in (_LOW, _MIDDLE, _HIGH):
        llm = engine(target, eagle, batches, _ADAPTIVE_TOKENS, acceptance=Simulated(tokens))
        engines[f"{tokens} tokens a round"] = llm
    compare(engines, batches)


def http(target: Target, batches: list[int], *, drafted: bool) -> None:
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(target.config.vocab_size)}, "w0"))
    options: dict[str, Any] = {"acceptance": Simulated(_HIGH), "adaptive": False} if drafted else {}
    options["tokenizer"] = PreTrainedTokenizerFast(tokenizer_object=words)
    on_the_way = list(range(1, max(batches) + 1))  # clients arrive one by one, so the smaller batches run too
    llm = engine(target, eagle_for(target) if drafted else None, on_the_way, _STREAM_TOKENS, **options)
    with Compiler() as compiler:
        prompts = [np.ones((batch, _STREAM_TOKENS // 2), np.int32) for batch in batches]  # a stream's mean context
        loops = [Loop(compiler, llm._runner.speculator, each, real_prefill=False, traced=False) for each in prompts]
    stream(llm, loops)


def stream(llm: LLM, loops: list[Loop]) -> None:
    for loop in loops:
        (timing, tokens, _), batch = loop.time(Sampled(), 1), len(loop.prompts)
        row, bare_ms = while_serving(llm, functools.partial(load, batch)), timing.seconds / tokens * 1e3
        print(f"batch {batch}: {bare_ms / row['per_token_ms_p50']:.3f} of the speed of the bare loop, {bare_ms:.3f} ms")
        print("   ", {key: round(value, 2) for key, value in row.items() if key.endswith(("p50", "p99", "per_s"))})


def compare(engines: dict[str, LLM], batches: list[int]) -> None:
    """Prefill is left out. Each engine starts with no idea of which level is best, so its trials count."""
    plain: dict[int, float] = {}
    for name, llm in engines.items():
        decode(llm, max(batches), _PROMPT_TOKENS, 1)  # takes the cache's memory
        for batch in batches:
            tokens = min(_ADAPTIVE_TOKENS, _TOKENS_IN_ALL // batch)
            seconds = decode(llm, batch, _PROMPT_TOKENS, tokens) - decode(llm, batch, _PROMPT_TOKENS, 1)
            rate = batch * (tokens - 1) / seconds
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
    sizes = {"concurrency": batch, "requests": batch, "context": _PROMPT_TOKENS, "max-tokens": _STREAM_TOKENS}
    with tempfile.TemporaryDirectory() as out:
        options = [f"--{name}={value}" for name, value in (sizes | {"out": out}).items()]
        command = [sys.executable, "-m", "specjax", "bench", "serve", f"http://127.0.0.1:{port}", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(next(Path(out).glob("*.json")).read_text())["tables"]["serve"][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["long", "adaptive", "http", "http-eagle"])
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--quantization")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    options = parser.parse_args()
    keep_compiled_programs()
    model = load_target(options.model, "auto", options.quantization)
    if options.what == "long":
        long(model)
    elif options.what == "adaptive":
        adaptive(model, options.batch)
    else:
        http(model, options.batch, drafted=options.what == "http-eagle")
