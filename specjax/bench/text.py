"""Reports as plain text."""

import sys
from typing import Any

from specjax.bench.report import Report, Row, columns

_FILES_ONLY = ("turns",)
_MOST_KERNELS = 40


def progress(row: Row) -> None:
    print(", ".join(f"{name} {_cell(name, value)}" for name, value in row.items()), file=sys.stderr, flush=True)


def render(report: Report) -> str:
    parts = [", ".join(f"{name} {_cell(name, value)}" for name, value in report.machine.items())]
    for name, rows in report.tables.items():
        if rows and name not in _FILES_ONLY:
            shown = rows[:_MOST_KERNELS] if name.startswith("profile") else rows
            rest = f"\n... and {len(rows) - len(shown)} more in the saved table" if len(shown) < len(rows) else ""
            parts.append(f"{name}\n{_table(shown)}{rest}")
    return "\n\n".join([*parts, *report.notes])


def _table(rows: list[Row]) -> str:
    """Markdown, so that it can be pasted. Errors come last, as they are long."""
    names = sorted(columns(rows), key=lambda name: name == "error")
    lines = [names, *([_cell(name, row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if name.endswith(("share", "spread")):
        return f"{value:.1%}"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
