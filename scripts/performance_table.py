"""Write the table in docs/reference/performance.md from the results in docs/reference/benchmarks/.

Each JSON file there is what `specjax bench rounds`, `kernel` or `startup` wrote to its `--out`.
"""

import dataclasses
import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from specjax.bench.results.report import VERSION, Row
from specjax.bench.settings import KernelSettings, RoundsSettings, StartupSettings
from specjax.bench.workloads.models import PLAIN, is_preset

PAGE = Path(__file__).parents[1] / "docs/reference/performance.md"
RESULTS = PAGE.with_name("benchmarks")

_BEGIN = "<!-- begin: written by scripts/performance_table.py -->"
_END = "<!-- end -->"
_SETTINGS = {"rounds": RoundsSettings, "kernel": KernelSettings, "startup": StartupSettings}
_FLAGS = {"backends": "--backend", "batches": "--batch", "contexts": "--context", "temperatures": "--temperature"}
_FLAGS |= {"tree_sizes": "--tree-size", "drafters": "--drafter", "texts": "--text"}
_FLAGS |= {"commands": "--command", "concurrencies": "--concurrency"}
_REPEATED = ("drafters", "texts")
_NOT_SHOWN = ("model", "profile", "peer_python")  # the last two are local paths, and change no figure
_COLUMNS = (
    *("Model", "Weights", "Work", "Batch", "Context"),
    *("Time", "Spread", "Tokens/s", "Plain steps", "Of the limit", "Run"),
)
_WORKLOAD = 5  # the columns that say what was timed
_STARTUP_COLUMNS = ("Model", "Weights", "Drafter", "Command", "Until", "Cold", "Second time", "Run")
_MOMENTS = {
    "loaded_s": "The weights are loaded, from the process's start",
    "first_token_s": "The first token, from then",
    "first_answer_s": "The first answer, from then",
    "every_batch_s": "Every batch size is ready, from then",
}
_LOAD_COLUMNS = (
    *("Model", "Weights", "Drafter", "Clients", "Prompt and answer"),
    *("Tokens/s", "First token, median", "Each later token, median", "Run"),
)

type Run = dict[str, Any]


def updated(page: str, folder: Path) -> str:
    before, rest = page.split(_BEGIN)
    _, after = rest.split(_END)
    runs = [_read(path) for path in sorted(folder.glob("*.json"))]
    return f"{before}{_BEGIN}\n\n{_figures(runs)}\n\n{_END}{after}"


def command(run: Run) -> str:
    if "command" in run:
        recorded = run["command"]
        return recorded if isinstance(recorded, str) else shlex.join(recorded)
    settings = run["settings"]
    words = ["specjax", "bench", run["mode"], settings["model"]]
    defaults = _SETTINGS[run["mode"]](model="").as_json()
    for field in dataclasses.fields(_SETTINGS[run["mode"]]):
        value = settings.get(field.name, defaults[field.name])
        if field.name not in _NOT_SHOWN and value != defaults[field.name]:
            words += _option(field.name, value)
    return shlex.join(words)


def _option(name: str, value: Any) -> list[str]:
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if isinstance(value, bool):
        return [flag if value else f"--no-{flag[2:]}"]
    if name == "gpt_fast":
        return [flag, "PATH"]
    if name in _REPEATED:
        return [word for each in value for word in (flag, each)]
    values = value if isinstance(value, list) else [value]
    spell = _length if name in ("contexts", "context") else _number
    return [flag, ",".join(map(spell, values))]


def _read(path: Path) -> Run:
    run = json.loads(path.read_text())
    if run["version"] > VERSION or run["mode"] not in _SETTINGS:
        sys.exit(f"error: {path.name} is not a result of this specjax's `bench rounds`, `kernel` or `startup`")
    failed = sum("error" in row for rows in run["tables"].values() for row in rows)
    if failed:
        print(f"{path.name}: {failed} of its rows failed, and are left out", file=sys.stderr)
    return run


def _figures(runs: list[Run]) -> str:
    if not runs:
        return "No results are stored."
    machines: dict[str, list[str]] = {}
    rows: dict[tuple[str, ...], list[str]] = {}
    starts: list[list[str]] = []
    loads: list[list[str]] = []
    commands = []
    for number, run in enumerate(runs, 1):
        machine = _machine(run["machine"])
        machines.setdefault(machine, []).append(str(number))
        commands.append(f"{command(run)}  # run {number}")
        if run["mode"] == "startup":
            starts += [[*cells, str(number)] for cells in _startup_rows(run)]
            loads += [[*cells, str(number)] for cells in _load_rows(run)]
            continue
        for cells in _rows(run):
            rows.setdefault((machine, *cells[:_WORKLOAD]), [*cells, str(number)])
    tables = {_COLUMNS: list(rows.values()), _STARTUP_COLUMNS: starts, _LOAD_COLUMNS: loads}
    parts = [
        *(f"{'All runs' if len(machines) == 1 else _runs(own)}: {machine}." for machine, own in machines.items()),
        *(_table(columns, own) for columns, own in tables.items() if own),
        "\n".join(["```sh", *commands, "```"]),
    ]
    return "\n\n".join(parts)


def _table(columns: Sequence[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *rows])


def _runs(numbers: list[str]) -> str:
    if len(numbers) > 2 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
        return f"Runs {numbers[0]} to {numbers[-1]}"
    return f"{'Run' if len(numbers) == 1 else 'Runs'} {', '.join(numbers)}"


def _machine(machine: dict[str, Any]) -> str:
    return f"{machine['device']}, with JAX {machine['jax']} and Flax {machine['flax']}"


def _model(run: Run) -> list[str]:
    """Its name and its weights."""
    settings = run["settings"]
    weights = settings.get("quantization") or run["machine"]["dtype"]
    return [f"`{settings['model']}`", f"{weights}, random" if is_preset(settings["model"]) else weights]


def _engine(run: Run) -> list[str]:
    return [*_model(run), f"`{run['settings']['drafter']}`"]


def _startup_rows(run: Run) -> Iterator[list[str]]:
    for name in run["settings"]["commands"]:
        starts = {row["start"]: row for row in _timed(run, "startup") if row["command"] == name}
        for column, moment in _MOMENTS.items():
            seconds = [starts.get(start, {}).get(column) for start in ("cold", "second")]
            if any(seconds):
                yield [*_engine(run), f"`{name}`", moment, *(f"{each:.1f} s" if each else "" for each in seconds)]


def _load_rows(run: Run) -> Iterator[list[str]]:
    lengths = f"{_length(run['settings']['context'])} and {_length(run['settings']['max_tokens'])}"
    for row in _timed(run, "serve"):
        later = "" if row["per_token_ms_p50"] is None else f"{row['per_token_ms_p50']:.2f} ms"
        figures = [f"{row['tokens_per_s']:,.0f}", f"{row['first_token_ms_p50']:,.0f} ms", later]
        yield [*_engine(run), str(row["concurrency"]), lengths, *figures]


def _rows(run: Run) -> Iterator[list[str]]:
    settings = run["settings"]
    model, weights = _model(run)
    pages = [] if settings["kv_cache_dtype"] == "auto" else [f"{settings['kv_cache_dtype']} KV cache"]
    if (share := settings.get("gpu_weights_percent", 1)) < 1:
        pages.append(f"streamed, with a share of {share:g} on the device")

    for row in _timed(run, "rounds"):
        work = ", ".join([_round(row, settings), *pages, f"`{row['backend']}`"])
        yield [model, weights, work, *_round_figures(row)]
    for row in _timed(run, "peers"):
        peer = row["peer"]
        is_named = "transformers" in peer or peer == "gpt-fast"
        yield [model, weights, peer if is_named else f"transformers, {peer}", *_round_figures(row)]
    for row in _timed(run, "first-token"):
        drafter = "" if row["drafter"] == PLAIN else f" with `{row['drafter']}`"
        work = ", ".join([f"First token{drafter}", *pages, f"`{row['backend']}`"])
        time = f"{row['first_token_ms']:.1f} ms"
        yield [model, weights, work, "1", _length(row["context"]), time, f"{row['spread']:.0%}", "", "", ""]
    for row in _timed(run, "kernel"):
        nodes = "1 node" if row["nodes"] == 1 else f"{row['nodes']} nodes"
        work = f"Attention alone, {nodes}, {run['machine']['dtype']}, `{row['kernel']}`"
        figures = [f"{row['us']:,.1f} µs", f"{row['spread']:.0%}", "", "", f"{row['bandwidth_share']:.0%}"]
        yield [model, "", work, str(row["batch"]), _length(row["context"]), *figures]


def _timed(run: Run, table: str) -> list[Row]:
    return [row for row in run["tables"].get(table, []) if "error" not in row]


def _round(row: Row, settings: dict[str, Any]) -> str:
    parts = ["Plain step"]
    if row["drafter"] != PLAIN:
        acceptance = f"{row['tokens_per_round']:.1f} tokens a round ({row['acceptance']})"
        parts = [f"Round of `{row['drafter']}`", f"{row['nodes']} nodes", acceptance]
    if row["temperature"]:
        parts.append(f"temperature {row['temperature']:g}")
        if settings["top_p"] < 1:
            parts.append(f"top-p {settings['top_p']:g}")
    if row.get("controls"):
        parts.append("under a grammar" if row["controls"] == "grammar" else "with controls")
    if row.get("distinct_experts"):
        parts.append(f"{row['distinct_experts']:.3g} distinct experts")
    if row.get("loras"):
        slots = "1 LoRA slot" if row["loras"] == 1 else f"{row['loras']} LoRA slots"
        parts.append(f"{slots} of rank {settings['max_lora_rank']}")
    return ", ".join(parts)


def _round_figures(row: Row) -> list[str]:
    """A peer's row has no limit, and no plain step to compare with."""
    compared = "plain_steps" in row and (row["drafter"] != PLAIN or row.get("loras"))
    return [
        str(row["batch"]),
        _length(row["context"]),
        f"{row['round_ms']:.2f} ms",
        f"{row['spread']:.0%}",
        f"{row['tokens_per_s']:,.0f}",
        f"{row['plain_steps']:.2f}" if compared else "",
        f"{row['limit_share']:.0%}" if "limit_share" in row else "",
    ]


def _length(tokens: int) -> str:
    return str(tokens) if tokens % 1024 else f"{tokens // 1024}k"


def _number(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(), RESULTS))
