"""From a profiler's trace to the kernels of a round, each with its stage."""

import collections
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.bench.results.report import Row
from specjax.kernels.device import device_profile

STAGES = ("draft", "verify", "accept", "commit", "other")

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.\-]+) = (.*)$", re.MULTILINE)
_OP_NAME = re.compile(r'op_name="([^"]*)"')
_CONTAINER = re.compile(r" (while|conditional|call)\(")


@dataclasses.dataclass(frozen=True)
class Kernel:
    start: float  # in microseconds
    end: float
    name: str
    operation: str = ""  # the HLO instruction that launched it, if the trace says
    stage: str = "other"


def record(call: Callable[[], Any], folder: Path) -> list[Kernel]:
    """Trace a call into `folder`, and return what ran on the device."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        jax.block_until_ready(call())
    newest = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    on_cpu, kernels = device_profile().is_cpu, []
    for plane in jax.profiler.ProfileData.from_file(str(newest)).planes:
        for line in plane.lines:
            if on_cpu or ("GPU" in plane.name and "Stream" in line.name):
                for event in line.events:
                    operation = str(dict(event.stats).get("hlo_op", ""))
                    if operation or not on_cpu:
                        kernels.append(Kernel(event.start_ns / 1e3, event.end_ns / 1e3, event.name, operation))
    if not kernels:
        raise RuntimeError("the profiler saw no kernels")
    return sorted(kernels, key=lambda kernel: kernel.start)


def with_stages(kernels: list[Kernel], hlo: str, rounds: int) -> list[Kernel]:
    """Find the stage of each kernel of these many rounds, and drop the events that only enclose others.

    In a CUDA graph a kernel has only its name, which stages may share. If the HLO does not give that name one stage,
    the kernel belongs to the stage that the round is in.
    """
    stages, containers = _read_hlo(hlo)
    kernels = [kernel for kernel in kernels if _plain(kernel.name) not in containers]
    possible = [sorted(stages[_plain(kernel.operation)] or stages[_plain(kernel.name)]) for kernel in kernels]
    found = zip(kernels, possible, _progress(possible, rounds), strict=True)
    return [dataclasses.replace(kernel, stage=its[0] if len(its) == 1 else reached) for kernel, its, reached in found]


def _progress(possible: list[list[str]], rounds: int) -> list[str]:
    """The stages in their order, round after round, cut so as to agree with the most kernels.

    The kernel before is no guide, as XLA runs some small ones of a later stage early.
    """
    order = np.array([stage for stage in STAGES[:-1] if any(stage in its for its in possible)] * rounds or ["other"])
    agreements = [np.zeros(len(order))]  # the most so far, if the round is at each place
    for its in possible:
        agreements.append(np.maximum.accumulate(agreements[-1]) + np.isin(order, its))
    places = [len(order) - 1]
    for counts in agreements[:0:-1]:
        places.append(int(counts[: places[-1] + 1].argmax()))
    return order[places[:0:-1]].tolist()


def stage_shares(kernels: list[Kernel]) -> dict[str, float]:
    """Each stage's share of the time in which the device was busy."""
    charged = _charged(kernels)
    total = sum(time for _, time in charged)
    return {stage: sum(time for kernel, time in charged if kernel.stage == stage) / total for stage in STAGES}


def kernel_table(kernels: list[Kernel], rounds: int, round_us: float) -> list[Row]:
    """One round, dearest kernels first. The gaps are what is left of the untraced round, so the rows sum to it."""
    times = collections.defaultdict(list)
    for kernel, time in _charged(kernels):
        times[kernel.name, kernel.stage].append(time)
    rows: list[Row] = [
        {"kernel": name, "stage": stage, "calls": len(each) / rounds, "us": sum(each) / rounds}
        for (name, stage), each in times.items()
    ]
    rows.sort(key=lambda row: -row["us"])
    rows.insert(0, {"kernel": "(gaps)", "stage": None, "calls": None, "us": round_us - sum(row["us"] for row in rows)})
    return [row | {"share": row["us"] / round_us} for row in rows]


def _charged(kernels: list[Kernel]) -> list[tuple[Kernel, float]]:
    """A kernel may start while the one before it still runs. It pays only from that one's end."""
    charged, busy_until = [], 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.end):
        charged.append((kernel, kernel.end - max(kernel.start, busy_until)))
        busy_until = kernel.end
    return charged


def _read_hlo(hlo: str) -> tuple[collections.defaultdict[str, set[str]], set[str]]:
    """The stages that each instruction or Mosaic kernel shows, and the instructions that only run others."""
    stages, containers = collections.defaultdict(set), set()
    for name, rest in _INSTRUCTION.findall(hlo):
        if _CONTAINER.search(rest):
            containers.add(_plain(name))
        elif found := _OP_NAME.search(rest):
            scopes = found[1].split("/")
            # An operation from an inner function may have lost the scopes of its caller.
            outside = "other" if scopes[0].startswith("jit(") and scopes[1:2] == ["while"] else None
            if stage := next((scope for scope in scopes if scope in STAGES), outside):
                stages[_plain(name)].add(stage)
                if 'custom_call_target="mosaic_gpu' in rest:
                    stages[f"{scopes[-2]}_mosaic_gpu_kernel"].add(stage)
    return stages, containers


def _plain(name: str) -> str:
    """An instruction's name as a kernel spells it."""
    return re.sub(r"[.\-]", "_", name)
