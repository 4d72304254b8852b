"""Compiles every program that serving can need, several at a time."""

import gc
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from specjax.engine.scheduler.scheduler import Scheduler


def warm_up(scheduler: Scheduler, batch_sizes: Iterable[int], *, progress: bool) -> None:
    scheduler.clear()
    scheduler.restart()  # running each program once overwrites the FSM table
    runner, levels = scheduler.runner, scheduler.runner.levels
    buckets = sorted({levels.bucket(rows) for rows in batch_sizes})
    bursts = [(bucket, level) for bucket in buckets for level in {*levels.choices(bucket), levels.plain}]
    rows = max(buckets, default=1)
    # Every host has to compile a program at the same point, which is when it first runs.
    lowerings = [] if runner.broadcaster else runner.lowerings(bursts, rows)

    columns = "Compiling", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task("", total=len(lowerings) + 1)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            # Lowering is Python, and gains nothing from threads.
            compiling = [pool.submit(lower().compile) for lower in lowerings]
            for future in compiling:
                future.result()
                bar.advance(task)
        runner.run_each_once(rows)
        scheduler.bursts.prepare_all(buckets)
        bar.advance(task)
    gc.collect()  # tracing leaves so many objects that a full collection is due, and that takes seconds
