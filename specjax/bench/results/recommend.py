"""Which tree to use: measured costs, against measured acceptance or a model of it."""

import heapq
import math
from collections.abc import Iterable

from specjax.bench.results.report import Row, grouped
from specjax.bench.workloads.models import PLAIN
from specjax.decode.drafting.drafter import Drafter
from specjax.decode.drafting.shapes import ShapedDrafter, StaticTree

_FIRST_CHOICE, _DECAY = 0.7, 2.6

SIMULATED = "Simulated acceptance is forced: the costs are real, and tokens/s and speed-up are projections."
ACCEPTANCE_MODEL = (
    f"Modelled acceptance is an assumption, the same for every drafter: a drafter's n-th choice is right with "
    f"probability {_FIRST_CHOICE} / n^{_DECAY}. Speeds that rest on it are projections."
)


def modelled_tokens(drafter: Drafter) -> float:
    """The tokens a round that `ACCEPTANCE_MODEL` predicts. A drafter with no fixed shape counts as a chain."""

    def chance(ranks: Iterable[int]) -> float:
        return math.prod(_FIRST_CHOICE / (rank + 1) ** _DECAY for rank in ranks)

    if not isinstance(drafter, ShapedDrafter):
        return sum(chance([0] * depth) for depth in range(drafter.depth + 1))
    if isinstance(shape := drafter.shape, StaticTree):
        return 1 + sum(map(chance, shape.choices))
    level, nodes = [1.0], [1.0]
    for _ in range(shape.depth):
        level = [
            parent * chance([rank]) for parent in heapq.nlargest(shape.top_k, level) for rank in range(shape.top_k)
        ]
        nodes += level
    return sum(heapq.nlargest(shape.size, nodes))


def recommend(rows: list[Row]) -> list[Row]:
    """For each workload and drafter the fastest tree, or plain decoding if none beats it."""
    workload = ("backend", "batch", "context", "temperature")
    advice = []
    for (*values, name), trees in grouped(rows, *workload, "drafter").items():
        if name != PLAIN and (trees := [row for row in trees if "plain_steps" in row]):
            measured = trees[0]["acceptance"] == "measured"
            tokens = "tokens_per_round" if measured else "modelled_tokens"
            best = max(trees, key=lambda row: row[tokens] / row["plain_steps"])
            speedup = best[tokens] / best["plain_steps"]
            advice.append(
                dict(zip(workload, values, strict=True))
                | {"drafter": name, "use": f"{best['nodes']} nodes" if speedup > 1 else "plain decoding"}
                | {"acceptance": "measured" if measured else "modelled", "tokens_per_round": best[tokens]}
                | {"speedup": speedup}
            )
    return advice
