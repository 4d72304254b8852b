"""What a run measured, as versioned JSON and as one CSV file for each table."""

import csv
import dataclasses
import io
import json
from pathlib import Path
from typing import Any, Self

from specjax.atomic import write_atomically
from specjax.encoding import decode
from specjax.errors import ConfigError
from specjax.terminal import say

VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

type Row = dict[str, Any]


@dataclasses.dataclass
class Report:
    mode: str  # "rounds", "kernel", "prompts", "serve" or "startup", which also names the files
    settings: dict[str, Any]
    machine: dict[str, Any] = dataclasses.field(default_factory=dict)
    tables: dict[str, list[Row]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            fields = json.loads(decode(path.read_bytes(), path, ConfigError))
            if (version := fields.pop("version")) > VERSION:
                raise ConfigError(f"{path} has format version {version}, and this specjax reads {VERSION}; upgrade it")
            return cls(**fields)
        except ConfigError:
            raise
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(f"{path} is not a result of specjax bench") from error

    @property
    def has_rows(self) -> bool:
        return any(self.tables.values())

    def table(self, name: str) -> list[Row]:
        return self.tables.setdefault(name, [])

    def add(self, table: str, row: Row, folder: Path | None) -> None:
        """Show a row on stderr and save it at once, so that a kill loses nothing."""
        self.table(table).append(row)
        say(in_one_line({name: row[name] for name in row if name != "answer"}))
        self.save(folder)

    def save(self, folder: Path | None) -> None:
        """A report with no rows yet does not take the place of an earlier run's."""
        if folder is None:
            return
        path = folder / f"{self.mode}.json"
        if not self.has_rows and path.exists():
            return
        _write(path, json.dumps({"version": VERSION, **vars(self)}) + "\n")
        for name, rows in self.tables.items():
            if rows:
                _write(folder / (f"{name}.csv" if name == self.mode else f"{self.mode}-{name}.csv"), _csv(rows))


def columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def grouped(rows: list[Row], *names: str) -> dict[tuple[Any, ...], list[Row]]:
    """The rows that did not fail, by their values in these columns."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        if "error" not in row:
            groups.setdefault(tuple(row[name] for name in names), []).append(row)
    return groups


def cell(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if name.endswith(("share", "spread")):
        return f"{value:.1%}"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def in_one_line(row: Row) -> str:
    return ", ".join(f"{name} {text}" for name, value in row.items() if (text := cell(name, value)))


def _csv(rows: list[Row]) -> str:
    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, columns(rows))
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _write(path: Path, text: str) -> None:
    try:
        write_atomically(path, text.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}") from error
