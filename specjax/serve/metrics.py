"""What `/metrics` shows."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from specjax.engine.llm import LLM
    from specjax.engine.requests.results import Delta

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
_GAUGES = {
    "running": "Samples in the batch",
    "waiting": "Samples that wait for a row or for pages",
    "pages": "Pages in the pool",
    "pages_in_use": "Pages that requests hold",
    "pages_cached": "Pages that the prefix cache holds",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that the prefix cache had",
    "generated_tokens": "Tokens generated",
    "rounds": "Rounds, summed over samples",
    "drafted": "Tokens drafted",
    "accepted": "Drafts accepted",
    "preemptions": "Samples that gave up their pages, to be recomputed",
}


class Monitor(Collector):
    def __init__(self, llm: LLM, requests: Sized) -> None:
        self._llm, self._requests = llm, requests
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.responses = Counter("specjax_responses", "API replies by status", ["status"], registry=self._registry)
        self.first_token = self._histogram("first_token", "From a request's arrival to a sample's first token")
        self.per_token = self._histogram("per_token", "A sample's mean time for each later token")
        self.latency = self._histogram("latency", "From a request's arrival to a sample's end")

    def collect(self) -> Iterator[Metric]:
        now = self._llm.metrics()
        yield GaugeMetricFamily("specjax_requests", "Requests under way, which --max-queue limits", len(self._requests))
        yield from (GaugeMetricFamily(f"specjax_{name}", text, getattr(now, name)) for name, text in _GAUGES.items())
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"specjax_{name}", text, getattr(now, name))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"specjax_{name}_seconds", text, buckets=_SECONDS, registry=self._registry)


class Stopwatch:
    """Times the samples of one request."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._began = monitor, time.monotonic()
        self._first: dict[int, tuple[float, int]] = {}  # when each sample's first tokens came, and how many

    def note(self, index: int, delta: Delta) -> None:
        now = time.monotonic()
        if index not in self._first:
            self._first[index] = now, len(delta.token_ids)
            self._monitor.first_token.observe(now - self._began)
        if delta.result:
            self._monitor.latency.observe(now - self._began)
            then, count = self._first[index]
            if (later := len(delta.result.token_ids) - count) > 0:
                self._monitor.per_token.observe((now - then) / later)
