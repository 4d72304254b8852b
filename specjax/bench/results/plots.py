"""A picture of each report. No window and no global state of matplotlib is involved."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specjax.atomic import replacing
from specjax.bench.measure.trace import STAGES
from specjax.bench.results.report import Report, Row, grouped

_WIDTH, _INCHES_PER_BAR = 11, 0.3
_AXES = {
    "nodes": "{} nodes",
    "backend": "{}",
    "batch": "batch {}",
    "context": "context {}",
    "temperature": "T = {}",
    "controls": "controls {}",
    "loras": "{} LoRA slots",
}


def draw(report: Report, folder: Path) -> None:
    rows = [row for row in report.table(report.mode) if "error" not in row]
    if not rows:
        return
    figure = Figure(figsize=(_WIDTH, 1.8 + _INCHES_PER_BAR * len(rows)), layout="constrained")
    _DRAW[report.mode](figure, rows)
    _save(figure, report, folder / f"{report.mode}.png")

    if report.mode == "rounds":
        for swept in ("batch", "context", "nodes"):
            _sweep(report, rows, swept, folder)


def _rounds(figure: Figure, rows: list[Row]) -> None:
    time, speed = figure.subplots(1, 2, sharey=True)
    places, left = range(len(rows)), [0.0] * len(rows)
    time.barh(places, [row["round_ms"] for row in rows], color="lightgray")
    for stage in STAGES:
        widths = [row.get(f"{stage}_ms", 0) for row in rows]
        time.barh(places, widths, left=left, label=stage if any(widths) else None)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    time.plot([row["limit_ms"] for row in rows], places, "k|", markersize=14, label="bandwidth limit")
    time.set(xlabel="ms a round", xlim=(0, 1.05 * max(row["round_ms"] for row in rows)))
    _name_bars(time, rows, "drafter")
    _bars(speed, rows, "tokens_per_s", "tokens/s", "{:.0f}", colour="gray")
    figure.legend(loc="outside lower center", ncols=len(STAGES) + 1, frameon=False)


def _kernel(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    _bars(axes, rows, "bandwidth_share", "share of the measured bandwidth", "{:.0%}")
    _name_bars(axes, rows, "kernel")


def _prompts(figure: Figure, rows: list[Row]) -> None:
    speedup, tokens = figure.subplots(1, 2, sharey=True)
    _bars(speedup, rows, "speedup", "speed-up over plain decoding", "{:.2f}")
    speedup.axvline(1, color="black", linewidth=0.8)
    _bars(tokens, rows, "tokens_per_round", "tokens a round", "{:.2f}")
    _name_bars(speedup, rows, "category", "drafter")


_DRAW: dict[str, Callable[[Figure, list[Row]], None]] = {"rounds": _rounds, "kernel": _kernel, "prompts": _prompts}


def _sweep(report: Report, rows: list[Row], swept: str, folder: Path) -> None:
    fixed = [name for name in _AXES if name != swept and name in rows[0]]
    lines = [line for line in grouped(rows, "drafter", *fixed).values() if len(line) > 1]
    if not lines:
        return
    figure = Figure(figsize=(_WIDTH, 5), layout="constrained")
    axes = figure.subplots()
    for line, label in zip(lines, _labels([line[0] for line in lines], ("drafter",), fixed), strict=True):
        axes.plot(*zip(*sorted((row[swept], row["round_ms"]) for row in line), strict=True), "o-", label=label)
    values = sorted({row[swept] for line in lines for row in line})
    axes.set_xscale("log", base=2)
    axes.set_xticks(values, [str(value) for value in values])
    axes.set(xlabel=swept, ylabel="ms a round", ylim=(0, 1.1 * max(row["round_ms"] for line in lines for row in line)))
    figure.legend(loc="outside right center", frameon=False)
    _save(figure, report, folder / f"rounds-by-{swept}.png")


def _save(figure: Figure, report: Report, path: Path) -> None:
    figure.suptitle(_literal(f"{report.settings['model']} on {report.machine['device']}"))
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)


def _bars(axes: Axes, rows: list[Row], column: str, label: str, form: str, colour: str | None = None) -> None:
    colours = {name: colour or f"C{index}" for index, name in enumerate(dict.fromkeys(map(_contender, rows)))}
    bars = axes.barh(range(len(rows)), [row[column] for row in rows], color=[colours[_contender(row)] for row in rows])
    marks = [" (simulated)" if row.get("acceptance") == "simulated" else "" for row in rows]
    axes.bar_label(bars, [form.format(row[column]) + mark for row, mark in zip(rows, marks, strict=True)], padding=3)
    axes.set(xlabel=label, xlim=(0, 1.45 * max(row[column] for row in rows)))


def _contender(row: Row) -> str:
    return row.get("drafter") or row["kernel"]


def _name_bars(axes: Axes, rows: list[Row], *names: str) -> None:
    axes.set_yticks(range(len(rows)), _labels(rows, names, list(_AXES)))
    axes.set_ylim(len(rows) - 0.4, -0.6)


def _labels(rows: list[Row], names: tuple[str, ...], settings: list[str]) -> list[str]:
    """The names, then only the settings in which these rows differ."""
    varied = [name for name in settings if len({row.get(name) for row in rows}) > 1]

    def label(row: Row) -> str:
        parts = [row[name] if len(row[name]) <= 44 else f"...{row[name][-41:]}" for name in names]
        parts += [_AXES[name].format(row[name]) for name in varied if row[name] is not None]
        return _literal(", ".join(parts).replace(", 1 nodes", ", 1 node"))

    return [label(row) for row in rows]


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib would read it as mathematics
