"""Loads an OpenAI-compatible server with streamed requests, and times what comes back. Nothing here imports JAX."""

import asyncio
import dataclasses
import itertools
import json
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from specjax.bench.results.report import Report, Row
from specjax.bench.settings import LoadSettings
from specjax.errors import ConfigError, brief
from specjax.text.prompt_files import read_prompts

_PERCENTILES = (50, 90, 99)
_RANDOM_IDS = 256  # every vocabulary has this many
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600)


@dataclasses.dataclass
class _Reply:
    sent: float
    arrivals: list[float] = dataclasses.field(default_factory=list)  # of the chunks that hold a choice
    first_tokens: int = 1  # in the first of them
    usage: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None

    def read(self, line: bytes) -> None:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            return
        chunk = json.loads(data)
        if not isinstance(chunk, dict) or not isinstance(chunk.get("usage") or {}, dict):
            raise ValueError(f"a chunk is not in OpenAI's format: {brief(chunk)}")
        if "error" in chunk:
            self.error = str(chunk["error"])
        self.usage = chunk.get("usage") or self.usage
        # Tokens are counted by usage, since a chunk may hold many and their text may be empty.
        if chunk.get("choices") and self.usage.get("completion_tokens") != 0:
            if not self.arrivals:
                self.first_tokens = self.usage.get("completion_tokens", 1)
            self.arrivals.append(time.perf_counter())


def run_load_benchmark(settings: LoadSettings, api_key: str | None, out: Path | None) -> Report:
    texts = None if settings.prompts is None else [question.turns[0] for question in read_prompts(settings.prompts)]

    async def run() -> Report:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=_TIMEOUT) as session:
            return await _Client(settings, session, texts).measure(out)

    return asyncio.run(run())


class _Client:
    def __init__(self, settings: LoadSettings, session: aiohttp.ClientSession, texts: list[str] | None) -> None:
        self._settings, self._session, self._texts = settings, session, texts
        self._base = settings.url.rstrip("/").removesuffix("/v1") + "/v1"
        self._url = self._base + ("/chat/completions" if texts and not settings.raw else "/completions")

    async def measure(self, out: Path | None) -> Report:
        settings = self._settings
        model = settings.model or await self._first_model()
        if error := (await self._ask(next(self._bodies(model)), time.perf_counter())).error:
            raise ConfigError(f"A first request to {self._url} failed: {error}")
        report = Report("serve", settings.as_json(), {"server": self._base, "model": model})
        kind = "concurrency" if settings.concurrencies else "rate"
        for load in settings.concurrencies or settings.rates:
            count = settings.requests or max(16, round(load * (4 if kind == "concurrency" else 30)))
            bodies = list(itertools.islice(self._bodies(model), count))
            replies = await (
                self._closed_loop(bodies, int(load)) if kind == "concurrency" else self._open_loop(bodies, load)
            )
            report.add("serve", {kind: load, **_summary(replies)}, out)
        return report

    async def _closed_loop(self, bodies: list[bytes], concurrency: int) -> list[_Reply]:
        left = iter(bodies)

        async def user() -> list[_Reply]:
            return [await self._ask(body, time.perf_counter()) for body in left]

        return list(itertools.chain(*await asyncio.gather(*(user() for _ in range(concurrency)))))

    async def _open_loop(self, bodies: list[bytes], rate: float) -> list[_Reply]:
        """Poisson arrivals. A request's clock starts when it is due, so a late sender hides no delay."""

        async def user(body: bytes, due: float) -> _Reply:
            await asyncio.sleep(due - time.perf_counter())
            return await self._ask(body, due)

        gaps = np.random.default_rng(self._settings.seed).exponential(1 / rate, len(bodies))
        return await asyncio.gather(*map(user, bodies, (time.perf_counter() + gaps.cumsum()).tolist()))

    def _bodies(self, model: str) -> Iterator[bytes]:
        settings, random = self._settings, np.random.default_rng(self._settings.seed)
        for index in itertools.count():
            body: dict[str, Any] = {
                "model": model,
                "max_tokens": settings.max_tokens,
                "temperature": settings.temperature,
                "seed": settings.seed + index,
                "stream": True,
                "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            }
            if not settings.reuse_prefixes:
                body["cache_salt"] = secrets.token_hex(8)
            if self._texts is None:
                ids = random.integers(_RANDOM_IDS, size=settings.context or 1024).tolist()
                body |= {"prompt": ids, "ignore_eos": True}
            else:
                text = self._texts[index % len(self._texts)]
                body |= {"prompt": text} if settings.raw else {"messages": [{"role": "user", "content": text}]}
            yield json.dumps(body).encode()

    async def _ask(self, body: bytes, sent: float) -> _Reply:
        reply = _Reply(sent)
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    reply.error = await _refusal(response)
                    return reply
                async for line in response.content:
                    reply.read(line)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            reply.error = str(error) or type(error).__name__
        counts = [reply.first_tokens, reply.usage.get("prompt_tokens"), reply.usage.get("completion_tokens")]
        if reply.error is None and not (reply.arrivals and all(isinstance(n, int) and n > 0 for n in counts)):
            reply.error = "the stream ended without tokens or without usage"
        return reply

    async def _first_model(self) -> str:
        url = f"{self._base}/models"
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status != 200:
                    raise ConfigError(f"Cannot list the models at {url}: {await _refusal(response)}")
                return (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError, LookupError, TypeError) as error:
            raise ConfigError(f"Cannot list the models at {url}: {error}") from error


async def _refusal(response: aiohttp.ClientResponse) -> str:
    return f"status {response.status}, {brief(await response.text(errors='replace') or response.reason, 300)}"


def _summary(replies: list[_Reply]) -> Row:
    good, errors = [r for r in replies if r.error is None], [r.error for r in replies if r.error is not None]
    row: Row = {"requests": len(replies), "failed": len(errors)} | ({"error": errors[0]} if errors else {})
    if not good:
        return row
    seconds = max(r.arrivals[-1] for r in good) - min(r.sent for r in replies)
    tokens = sum(r.usage["completion_tokens"] for r in good)
    row |= {"tokens": tokens, "requests_per_s": len(good) / seconds, "tokens_per_s": tokens / seconds}
    later = [(r.arrivals[-1] - r.arrivals[0], r.usage["completion_tokens"] - r.first_tokens) for r in good]
    times = {
        "first_token": [r.arrivals[0] - r.sent for r in good],
        "per_token": [span / count for span, count in later if count > 0],
        "gap": [after - before for r in good for before, after in itertools.pairwise(r.arrivals)],
    }
    for name, values in times.items():
        row |= {f"{name}_ms_p{p}": 1000 * float(np.percentile(values, p)) if values else None for p in _PERCENTILES}

    def total(details: str, name: str) -> int:
        return sum((r.usage.get(details) or {}).get(name) or 0 for r in good)

    prompt_tokens = sum(r.usage["prompt_tokens"] for r in good)
    return row | {
        "accepted_share": total("completion_tokens_details", "accepted_prediction_tokens") / tokens,
        "cached_share": total("prompt_tokens_details", "cached_tokens") / prompt_tokens,
    }
