"""The cost of a round, over drafters, trees, batches and contexts, always beside plain decoding."""

import dataclasses
import functools
import gc
import itertools
import math
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import jax
import numpy as np

from specjax.bench.measure import trace
from specjax.bench.measure.bandwidth import measure_bandwidth, measure_bus
from specjax.bench.measure.experts import DISTINCT_EXPERTS
from specjax.bench.measure.first_token import FirstToken
from specjax.bench.measure.limit import round_bytes
from specjax.bench.measure.loop import HEADROOM, Loop, Sampled
from specjax.bench.measure.machine import describe_machine, peak_memory_gb
from specjax.bench.measure.timing import Compiler, noting_failure
from specjax.bench.peers.launch import check_gpt_fast_runs, gpt_fast_rows, transformers_rows
from specjax.bench.results.recommend import ACCEPTANCE_MODEL, SIMULATED, modelled_tokens, recommend
from specjax.bench.results.report import Report, Row
from specjax.bench.settings import RoundsSettings
from specjax.bench.workloads.adapters import random_adapters, with_adapters
from specjax.bench.workloads.contexts import make_prompts, read_documents
from specjax.bench.workloads.controls import CONTROLS, fsm_table_for
from specjax.bench.workloads.models import (
    PLAIN,
    Entrant,
    build_entrants,
    config_of,
    is_random,
    load_target,
    tokenizer_of,
)
from specjax.decode.sampling.accept import Simulated
from specjax.decode.state import Pools, Speculator
from specjax.engine.setup.streamed_weights import check_share
from specjax.engine.setup.weights import snapshot
from specjax.errors import ConfigError
from specjax.model.streaming import streamed_bytes
from specjax.model.target import Target
from specjax.text.tokenizer import Tokenizer

_TRACED_ROUNDS = 3
_ROUNDS_TO_MEASURE_ACCEPTANCE = 12  # in each repeat


@dataclasses.dataclass(frozen=True)
class _Case:
    row: Row
    loop: Loop
    sampled: Sampled


def run_rounds_benchmark(settings: RoundsSettings, out: Path | None) -> Report:
    config, tokenizer = config_of(settings.model), tokenizer_of(settings.model)
    if max(settings.contexts) > (longest := config.max_positions - HEADROOM):
        raise ConfigError(
            f"Rows grow by up to {HEADROOM} tokens and the model has {config.max_positions} positions, so "
            + (f"--context can be at most {longest}" if longest > 0 else "it is too short to be timed")
        )
    check_share(settings.gpu_weights_percent, config, on_mesh=False)
    if settings.gpt_fast:
        check_gpt_fast_runs(config)
    documents = read_documents(settings.texts, tokenizer, max(settings.contexts))
    prompts = functools.partial(make_prompts, documents, config.vocab_size)
    report = Report("rounds", settings.as_json())
    report.save(out)
    if settings.has_peers:
        shapes = itertools.product(settings.batches, settings.contexts)
        work = {"prompts": [prompts(*shape).tolist() for shape in shapes]}
        for row in transformers_rows(settings, report, work) if settings.peers else ():
            report.add("peers", row, out)
        for row in gpt_fast_rows(settings, config, report, work) if settings.gpt_fast else ():
            report.add("peers", row, out)

    report.machine = describe_machine()
    bandwidth = measure_bandwidth(report)
    bus = measure_bus(report) if settings.gpu_weights_percent < 1 else math.inf
    cases, engines = _compile(settings, tokenizer, prompts, report, out)

    while engines:
        row, engine = engines.pop(0)
        with noting_failure(row):
            timing = engine.result().time(row["context"])
            row |= {"first_token_ms": timing.seconds * 1e3, "spread": timing.spread}
        del engine
        report.add("first-token", row, out)
    gc.collect()  # the engines' pools must be gone before the largest rows run

    for case in cases:
        with noting_failure(case.row):
            _time(case, bandwidth, bus)
            if settings.profile:
                case.row["host_loop_ms"] = case.loop.time(case.sampled, 1, profiled=True)[0].seconds * 1e3
            _compare(case.row, report.table("rounds"))
        report.add("rounds", case.row, out)
    _conclude(report)
    report.save(out)

    # Last, since a profiler may slow what runs after it.
    for case in cases:
        if "error" not in case.row:
            with noting_failure(case.row, "trace_error"):
                _trace(case, settings, report)
            report.save(out)
    return report


def _compile(
    settings: RoundsSettings,
    tokenizer: Tokenizer | None,
    prompts: Callable[[int, int], np.ndarray],
    report: Report,
    out: Path | None,
) -> tuple[list[_Case], list[tuple[Row, Future[FirstToken]]]]:
    target = load_target(
        settings.model, settings.dtype, settings.quantization, settings.kv_cache_dtype, settings.gpu_weights_percent
    )
    report.machine["dtype"] = str(target.dtype)
    entrants = build_entrants(settings.model, settings.drafters, settings.tree_sizes, target, tokenizer)
    speculators = [
        (entrant, _speculator(target, entrant, backend, settings))
        for backend in settings.backends
        for entrant in entrants
    ]
    cases, engines, fsm_table = [], [], fsm_table_for(target.config.vocab_size)
    adapters = random_adapters(target, settings.max_loras, settings.max_lora_rank) if settings.max_loras else None
    variants: list[bool | str] = [False, *["grammar"] * settings.grammar, *[True] * settings.controls]
    with Compiler() as compiler:
        for entrant, speculator in speculators if settings.first_token else ():
            ids = {length: prompts(1, length)[0].tolist() for length in settings.contexts}
            engine = compiler.submit(FirstToken, speculator, ids, settings.gpu_weights_percent)
            engines += [
                (entrant.columns | {"backend": speculator.backend, "context": length}, engine) for length in ids
            ]
        for batch, context, loras, (entrant, speculator) in itertools.product(
            settings.batches, settings.contexts, sorted({0, settings.max_loras}), speculators
        ):
            row = entrant.columns | {"backend": speculator.backend, "batch": batch, "context": context}
            if adapters:
                row["loras"] = loras
            with noting_failure(row):
                batch_ids = prompts(batch, context)
                adapted = with_adapters(target, adapters, batch) if adapters and loras else target
                loop = Loop(
                    compiler,
                    speculator.replace(target=adapted, fsm_table=fsm_table),
                    batch_ids,
                    real_prefill=bool(settings.texts),
                    traced=True,
                )
                for temperature, controls in itertools.product(settings.temperatures, variants):
                    sampled = Sampled(temperature, settings.top_p, controls)
                    columns = {"temperature": temperature, "controls": controls if len(variants) > 1 else None}
                    cases.append(_Case(row | columns, loop, sampled))
            if "error" in row:
                report.add("rounds", row, out)
    return cases, engines


def _speculator(target: Target, entrant: Entrant, backend: str, settings: RoundsSettings) -> Speculator:
    pools = jax.eval_shape(lambda: Pools.create(target, entrant.drafter, num_pages=1))
    speculator = Speculator(target, entrant.drafter, pools.backend(backend, target))
    if entrant.name == PLAIN:
        return speculator
    if settings.accept is not None:
        return speculator.replace(rule=snapshot(Simulated(settings.accept)))
    if settings.texts and not is_random(settings.drafters[entrant.name].source):
        return speculator
    return speculator.replace(rule=snapshot(Simulated(modelled_tokens(entrant.drafter))))


def _time(case: _Case, bandwidth: float, bus: float) -> None:
    row, loop, speculator = case.row, case.loop, case.loop.speculator
    simulated = isinstance(speculator.rule, Simulated)
    measured = not simulated and row["drafter"] != PLAIN
    timing, tokens, context = loop.time(case.sampled, _ROUNDS_TO_MEASURE_ACCEPTANCE if measured else 1)
    least_bytes = round_bytes(speculator.target, speculator.drafter, row["batch"], context)
    if loop.has_experts:
        row["distinct_experts"], expert_bytes = loop.count_experts(case.sampled)
        least_bytes += expert_bytes
    least_seconds = max(least_bytes / bandwidth, streamed_bytes(speculator.target) / bus)
    row |= {
        "acceptance": "simulated" if simulated else "measured" if measured else None,
        "tokens_per_round": tokens,
        "tokens_per_s": row["batch"] * tokens / timing.seconds,
        "round_ms": timing.seconds * 1e3,
        "spread": timing.spread,
        "call_ms": timing.call_seconds * 1e3,
        "limit_ms": least_seconds * 1e3,
        "limit_share": least_seconds / timing.seconds,
        "peak_gb": loop.peak_bytes / 1e9,
        "weights_and_pool_gb": loop.resident_bytes / 1e9,
        "compile_s": loop.compile_seconds,
    }
    if simulated:
        row["modelled_tokens"] = modelled_tokens(speculator.drafter)


def _compare(row: Row, earlier: list[Row]) -> None:
    """Plain decoding is timed before the drafters of the same workload, and before the rows with adapters."""
    for plain in [*earlier, row]:
        same = all(
            plain.get(name) == row.get(name) for name in ("backend", "batch", "context", "temperature", "controls")
        )
        if same and plain["drafter"] == PLAIN and not plain.get("loras") and "error" not in plain:
            row["plain_steps"] = row["round_ms"] / plain["round_ms"]
            row["speedup"] = row["tokens_per_s"] / plain["tokens_per_s"]


def _conclude(report: Report) -> None:
    report.machine["process_peak_gb"] = peak_memory_gb()
    bare = [row for row in report.table("rounds") if not row.get("controls") and not row.get("loras")]
    report.tables["recommended"] = recommend(bare)
    if report.settings["controls"] or report.settings["grammar"]:
        report.notes.append(CONTROLS)
    if any(row.get("acceptance") == "simulated" for row in report.table("rounds")):
        report.notes += [SIMULATED, ACCEPTANCE_MODEL]
    if any("distinct_experts" in row for row in report.table("rounds")):
        report.notes.append(DISTINCT_EXPERTS)


def _trace(case: _Case, settings: RoundsSettings, report: Report) -> None:
    row, loop = case.row, case.loop
    state = loop.start(case.sampled)

    def run(rounds: int) -> jax.Array:
        nonlocal state
        state = loop.run(state, rounds, profiled=True)
        return state.rows.status

    jax.block_until_ready(run(1))
    name, hlo = f"profile-{report.table('rounds').index(row) + 1}", loop.profiled_hlo()
    with tempfile.TemporaryDirectory() as scratch:
        kernels = trace.record(lambda: run(_TRACED_ROUNDS), (settings.profile or Path(scratch)) / name)
    kernels = trace.with_stages(kernels, hlo, _TRACED_ROUNDS)
    row.update({f"{stage}_ms": share * row["round_ms"] for stage, share in trace.stage_shares(kernels).items()})
    if settings.profile:
        row["profile"] = name
        report.tables[name] = trace.kernel_table(kernels, _TRACED_ROUNDS, row["round_ms"] * 1e3)
        (settings.profile / name / "round.hlo.txt").write_text(hlo)
