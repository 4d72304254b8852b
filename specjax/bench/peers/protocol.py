"""A peer's side of the exchange: a job comes as JSON on stdin, and rows leave as JSON lines on stdout."""

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

REPEATS, STEPS = 5, 12

Row = dict[str, Any]


class TorchPeer:
    """It has a method for each mode that it serves, which yields rows."""

    def __init__(self, job: dict[str, Any]) -> None:
        import torch

        self.job = job
        self.torch = torch
        self.on_gpu = torch.cuda.is_available() and os.environ.get("JAX_PLATFORMS") != "cpu"
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        self.about = {"device": torch.cuda.get_device_name() if self.on_gpu else "cpu", "torch": torch.__version__}
        torch.set_grad_enabled(False)

    def now(self) -> float:
        if self.on_gpu:
            self.torch.cuda.synchronize()
        return time.perf_counter()

    def time_steps(self, run: Callable[[int], Any], batch: int) -> Row:
        """`run(n)` queues n decoding steps. Its first call compiles them."""
        times = [self.now()]
        for _ in range(REPEATS + 1):
            run(STEPS)
            times.append(self.now())
        warm_up, *repeats = intervals(times)
        return speed([seconds / STEPS for seconds in repeats], batch, 1.0) | {"compile_s": warm_up}


def intervals(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def speed(round_seconds: list[float], batch: int, tokens_per_round: float) -> Row:
    median = statistics.median(round_seconds)
    return {
        "tokens_per_round": tokens_per_round,
        "tokens_per_s": batch * tokens_per_round / median,
        "round_ms": median * 1e3,
        "spread": (max(round_seconds) - min(round_seconds)) / median,
    }


def attempt(row: Row, measure: Callable[..., Row], *arguments: Any) -> Row:
    try:
        row |= measure(*arguments)
    except Exception as error:
        row["error"] = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return row


def answer(kind: type[TorchPeer]) -> None:
    # Libraries and compilers print too, so rows get the real stdout to themselves.
    with os.fdopen(os.dup(1), "w") as rows:
        os.dup2(2, 1)
        job = json.load(sys.stdin)
        started = attempt({}, lambda: {"peer": kind(job)})
        if "error" in started:
            print(json.dumps(started), file=rows)
            return
        peer = started["peer"]
        print(json.dumps({"about": peer.about}), file=rows, flush=True)
        for row in getattr(peer, job["mode"])():
            print(json.dumps(row), file=rows, flush=True)
