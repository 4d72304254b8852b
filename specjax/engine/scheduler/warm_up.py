"""Compiling what serving can need: all of it at once, or enough for one request and the rest meanwhile."""

import gc
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from specjax.engine.executor.compiler import Program
from specjax.engine.executor.runner import Runner
from specjax.engine.scheduler.scheduler import Scheduler


def warm_up(scheduler: Scheduler, batch_sizes: Iterable[int], *, progress: bool) -> None:
    runner = scheduler.runner
    buckets = sorted({runner.levels.bucket(rows) for rows in batch_sizes})
    _compile_now(scheduler, _bursts(runner, buckets), runner.passes(max(buckets, default=1)), progress)
    scheduler.bursts.prepare_all(buckets)


def warm_up_in_background(scheduler: Scheduler, *, progress: bool) -> list[Future[None]]:
    """Returns what is still under way."""
    runner = scheduler.runner
    rows = runner.capacity.max_num_seqs
    if runner.broadcaster:
        warm_up(scheduler, range(1, rows + 1), progress=progress)
        return []
    bursts = _bursts(runner, runner.levels.buckets)
    passes = runner.passes(rows)
    needed = [passes[0], *(program for program in passes if program.kind == "catch_up")]
    # Each bucket's last choice has no drafts if any has none, and then compiles in half the time.
    lone, *larger = (Program("burst", bucket, runner.levels.choices(bucket)[-1]) for bucket in runner.levels.buckets)
    _compile_now(scheduler, [lone], needed, progress)
    # One request's speed matters most, then room for more, then their prefill, and least a choice of how to speculate.
    return runner.compile(dict.fromkeys([bursts[0], *larger, *passes, *bursts]), deferred=True)


def _bursts(runner: Runner, buckets: Sequence[int]) -> list[Program]:
    """First the one that each bucket starts with."""
    levels = runner.levels
    first = [Program("burst", bucket, levels.first(bucket)) for bucket in buckets]
    every = [Program("burst", bucket, level) for bucket in buckets for level in (*levels.choices(bucket), levels.plain)]
    return list(dict.fromkeys(first + every))


def _compile_now(scheduler: Scheduler, bursts: list[Program], passes: list[Program], progress: bool) -> None:
    scheduler.clear()
    scheduler.restart()  # running each program once overwrites the FSM table
    columns = "Compiling", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
        futures = scheduler.runner.compile([*bursts, *passes, *scheduler.runner.small_programs()])
        task = bar.add_task("", total=len(futures) + 1)
        for future in futures:
            future.result()
            bar.advance(task)
        scheduler.runner.run_each_once(passes)
        scheduler.runner.run_encoders_once()
        bar.advance(task)
    gc.collect()  # tracing leaves so many objects that a full collection is due, and that takes seconds
