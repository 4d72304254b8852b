"""From timed turns to a paper's table."""

import statistics
from collections.abc import Sequence

from specjax.bench.results.report import Row, grouped
from specjax.bench.workloads.models import PLAIN

OVERALL = "overall"


def turn_key(row: Row) -> tuple[object, ...]:
    return row["question"], row["turn"], row["temperature"], row["seed"]


def repeated_4_grams(ids: Sequence[int]) -> int:
    """How many of them occurred earlier in the same text. Such text is easy to draft."""
    grams = [tuple(ids[start : start + 4]) for start in range(len(ids) - 3)]
    return len(grams) - len(set(grams))


def summarise(turns: list[Row]) -> list[Row]:
    """Each drafter by temperature and category, over the turns that plain decoding has answered too."""
    plain = {turn_key(row): row for row in grouped(turns, "drafter").get((PLAIN,), [])}
    paired = [row for row in turns if turn_key(row) in plain]
    categories = grouped(paired, "category")
    parts = [(OVERALL, paired), *((name, rows) for (name,), rows in categories.items() if len(categories) > 1)]
    summary = [
        {"category": category, "temperature": temperature, "drafter": name, "nodes": nodes} | _measures(own, plain)
        for category, rows in parts
        for (temperature, name, nodes), own in grouped(rows, "temperature", "drafter", "nodes").items()
    ]
    return sorted(summary, key=lambda row: row["temperature"])


def fastest(summary: list[Row]) -> list[Row]:
    """The best of specjax's own rows at each temperature. A peer's have no nodes."""
    own = [row for row in summary if row["category"] == OVERALL and row["nodes"] is not None]
    best = [max(rows, key=lambda row: row["speedup"]) for rows in grouped(own, "temperature").values()]
    return [{name: row[name] for name in ("temperature", "drafter", "nodes", "acceptance", "speedup")} for row in best]


def _measures(rows: list[Row], plain: dict[tuple[object, ...], Row]) -> Row:
    def speedup(rows: list[Row]) -> float:
        return _rate(rows) / _rate([plain[turn_key(row)] for row in rows])

    def deviation(*names: str) -> float | None:
        values = [speedup(part) for part in grouped(rows, *names).values()]
        return statistics.stdev(values) if len(values) > 1 else None

    compared = [row["digest"] != plain[turn_key(row)]["digest"] for row in rows if row["should_match"]]
    counted = [row for row in rows if row.get("repeats") is not None]
    grams = sum(max(row["tokens"] - 3, 0) for row in counted)
    return {
        "acceptance": rows[0]["acceptance"],
        "turns": len(rows),
        "tokens_per_round": sum(row["tokens"] for row in rows) / sum(row["rounds"] for row in rows),
        "tokens_per_s": _rate(rows),
        "speedup": speedup(rows),
        "sd_over_questions": deviation("question"),
        "sd_over_seeds": deviation("seed"),
        "repeated_share": sum(row["repeats"] for row in counted) / grams if grams else None,
        "mismatches": sum(compared) if compared else None,
    }


def _rate(rows: list[Row]) -> float:
    return sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows)
