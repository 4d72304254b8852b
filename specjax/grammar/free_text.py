"""Text that is free up to a tag."""

from collections import defaultdict
from collections.abc import Mapping

from specjax.grammar.expressions import Byte, Expression, Graph, series
from specjax.grammar.limits import Budget


def up_to(tags: Mapping[bytes, Expression], alphabet: int, budget: Budget, *, may_end: bool) -> Graph:
    """Bytes of the alphabet up to the first of these tags, the tag, and what goes with it. Or, if it `may_end`, no tag.

    A node is the longest start of a tag that the text ends with.
    """
    budget.spend(sum(len(tag) ** 2 for tag in tags))
    starts = list(dict.fromkeys([b"", *(tag[:size] for tag in tags for size in range(len(tag)))]))
    numbers = {start: number for number, start in enumerate(starts)}
    telling = {byte for tag in tags for byte in tag}
    others = alphabet & ~sum(1 << byte for byte in telling)
    nodes: list[list[tuple[Expression, int | None]]] = []
    for start in starts:
        budget.spend(len(telling) * (2 + len(start)))
        members = defaultdict(int, {0: others})
        edges: list[tuple[Expression, int | None]] = [(b"", None)] if may_end else []
        for byte in sorted(telling):
            endings = [(start + bytes([byte]))[cut:] for cut in range(len(start) + 2)]
            if found := [ending for ending in endings if ending in tags]:
                edges += [(series(bytes([byte]), tags[ending]), None) for ending in found]
            else:
                members[next(numbers[ending] for ending in endings if ending in numbers)] |= 1 << byte
        nodes.append(edges + [(Byte(bytes_), target) for target, bytes_ in members.items()])
    return Graph(nodes)
