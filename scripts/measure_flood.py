"""How much a flood of requests that are costly to prepare slows the streams that a server is running.

It starts a server of its own on loopback, and takes turns between quiet and each flood. A flood's clients each send
their next request when the last is answered. They run at the lowest priority, as real ones use none of its cores.
They share a token, by which the server tells them from the streams' client.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import Any

import aiohttp
import psutil

_STREAMS = 2
_CLIENTS = 8


def _chat(content: str, turns: int = 1, **fields: Any) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": content}] * turns, "max_tokens": 1, **fields}).encode()


def _with_new_schema(number: int) -> bytes:
    name = f"p{os.getpid()}_{number}_"
    properties = {f"{name}{index}": {"type": "string", "maxLength": 20 + index} for index in range(12)}
    return _chat("Hi", guided_json={"type": "object", "properties": properties, "required": list(properties)})


def _with_new_prompt(number: int) -> bytes:
    return _chat(f"{os.getpid()} {number}. " + "The quick brown fox jumps over the lazy dog. " * 100)


_LONG = _chat("The quick brown fox jumps over the lazy dog. " * 40_000)
_MANY = _chat("The quick brown fox jumps over the lazy dog. " * 10, turns=1_000)
FLOODS: dict[str, tuple[str, Callable[[int], bytes]]] = {
    "prompts of 1.8 MB, refused": ("/v1/chat/completions", lambda _: _LONG),
    "chats of 1,000 messages, refused": ("/v1/chat/completions", lambda _: _MANY),
    "the same chats, tokenized": ("/tokenize", lambda _: _MANY),
    "new prompts of 1,000 tokens, one token each": ("/v1/chat/completions", _with_new_prompt),
    "new schemas, one token each": ("/v1/chat/completions", _with_new_schema),
}


def flood(url: str, name: str, answered: "Synchronized[int]") -> None:
    os.nice(19)
    path, body = FLOODS[name]
    numbers = itertools.count()

    async def client(session: aiohttp.ClientSession) -> None:
        while True:
            async with session.post(path, data=body(next(numbers))) as response:
                await response.read()
                answered.value += 1

    async def run() -> None:
        async with aiohttp.ClientSession(url, headers={"Authorization": "Bearer flood"}) as session:
            await asyncio.gather(*(client(session) for _ in range(_CLIENTS)))

    asyncio.run(run())


async def tokens_per_second(url: str, seconds: float) -> float:
    """Of a stream, from its first event to its last."""

    async def stream(session: aiohttp.ClientSession) -> float:
        body = {"prompt": "Once", "max_tokens": 10**6, "ignore_eos": True, "stream": True, "return_token_ids": True}
        times = []
        counts = []
        async with session.post("/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    times.append(time.monotonic())
                    counts.append(len(json.loads(line[6:])["choices"][0]["token_ids"]))
                    if times[-1] - times[0] > seconds:
                        break
        return sum(counts[1:]) / (times[-1] - times[0])

    async with aiohttp.ClientSession(url) as session:
        return statistics.mean(await asyncio.gather(*(stream(session) for _ in range(_STREAMS))))


@contextlib.contextmanager
def own_server(arguments: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        command = [sys.executable, "-m", "specjax", "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
        with subprocess.Popen(command, stderr=log) as process:
            try:
                while not ("Every batch size" in (said := Path(log.name).read_text()) and "Serving" in said):
                    if process.poll() is not None:
                        sys.exit(said)
                    time.sleep(0.5)
                yield re.findall(r"at (http://\S+)/v1", said)[0], psutil.Process(process.pid)
            finally:
                process.terminate()


def cpu_ms_per_request(server: psutil.Process, answered: "Synchronized[int]", seconds: float) -> tuple[float, float]:
    """With no stream running: in the server's own process, whose GIL the engine needs, and in its children."""

    def totals() -> tuple[float, float, int]:
        children = sum(sum(child.cpu_times()[:2]) for child in server.children())
        return sum(server.cpu_times()[:2]), children, answered.value

    before = totals()
    time.sleep(seconds)
    own, children, count = (now - then for now, then in zip(totals(), before, strict=True))
    return 1000 * own / max(count, 1), 1000 * children / max(count, 1)


def measure(url: str, server: psutil.Process, name: str, seconds: float, repeats: int) -> None:
    ratios = []
    rates = []
    costs = []
    answered = multiprocessing.Value("i", 0)
    for _ in range(repeats):
        quiet = asyncio.run(tokens_per_second(url, seconds))
        flooder = multiprocessing.Process(target=flood, args=(url, name, answered))
        flooder.start()
        time.sleep(1)
        costs.append(cpu_ms_per_request(server, answered, seconds))
        before = answered.value
        ratios.append(asyncio.run(tokens_per_second(url, seconds)) / quiet)
        rates.append((answered.value - before) / seconds)
        flooder.kill()
        flooder.join()
        time.sleep(1)  # for what the server has begun
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{name}: {statistics.median(ratios):.2f} of the quiet speed ({spread}), {statistics.median(rates):.1f}/s")
    own, children = map(statistics.median, zip(*costs, strict=True))
    print(f"    CPU for each: {own:.1f} ms in the server's process, {children:.1f} ms in its children")


if __name__ == "__main__":
    others = "Other arguments, such as MODEL, --drafter, --max-num-seqs and --max-model-len, go to specjax serve."
    parser = argparse.ArgumentParser(description=__doc__, epilog=others)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="a word in the names of the floods to run")
    options, rest = parser.parse_known_args()
    with own_server(rest) as (address, started):
        for each in FLOODS:
            if options.only in each:
                measure(address, started, each, options.seconds, options.repeats)
