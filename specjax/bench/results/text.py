"""Reports as plain text."""

from specjax.bench.results.report import Report, Row, cell, columns, in_one_line

_FILES_ONLY = ("turns",)
_MOST_KERNELS = 40


def render(report: Report) -> str:
    parts = [in_one_line(report.machine)]
    for name, rows in report.tables.items():
        if rows and name not in _FILES_ONLY:
            shown = rows[:_MOST_KERNELS] if name.startswith("profile") else rows
            rest = f"\n... and {len(rows) - len(shown)} more in the saved table" if len(shown) < len(rows) else ""
            parts.append(f"{name}\n{_table(shown)}{rest}")
    return "\n\n".join([*parts, *report.notes])


def _table(rows: list[Row]) -> str:
    """Markdown, so that it can be pasted. Errors come last, as they are long."""
    names = sorted(columns(rows), key=lambda name: name == "error")
    lines = [names, *([cell(name, row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
