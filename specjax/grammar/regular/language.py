"""A regular language, as the smallest deterministic automaton over characters."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from specjax.grammar.expressions import NOTHING, UNBOUNDED, Expression, Graph
from specjax.grammar.limits import Budget
from specjax.grammar.regular import charsets, utf8
from specjax.grammar.regular.charsets import EVERYTHING, Charset

type Edges = list[tuple[Charset, int]]

_STEPS_PER_EDGE = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Language:
    """State 0 is the start, and every state has a way to an accepting one. An empty language has no states."""

    edges: list[Edges]
    accepting: list[bool]

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __contains__(self, text: str) -> bool:
        state = 0 if self else None
        for character in text:
            if state is None:
                break
            state = next((to for members, to in self.edges[state] if charsets.has(members, ord(character))), None)
        return state is not None and self.accepting[state]

    def expression(self, spell: Callable[[Charset], Expression] = utf8.encoded) -> Expression:
        spell = functools.cache(spell)
        nodes: list[list[tuple[Expression, int | None]]] = []
        for edges, accepts in zip(self.edges, self.accepting, strict=True):
            nodes.append([(spell(members), target) for members, target in edges])
            if accepts:
                nodes[-1].append((b"", None))
        return Graph(nodes) if self else NOTHING

    @functools.cached_property
    def shortest(self) -> list[int]:
        """For each state, the fewest characters that complete a text."""
        found = {state: 0 for state, accepts in enumerate(self.accepting) if accepts}
        queue = list(found)
        for state in queue:
            for source in self._sources[state]:
                if source not in found:
                    found[source] = found[state] + 1
                    queue.append(source)
        return [found[state] for state in range(len(self.edges))]

    @functools.cached_property
    def longest(self) -> list[int]:
        found = [UNBOUNDED] * len(self.edges)
        open_edges = [len(edges) for edges in self.edges]
        queue = [state for state, count in enumerate(open_edges) if not count]
        for state in queue:
            found[state] = max((found[target] + 1 for _, target in self.edges[state]), default=0)
            for source in self._sources[state]:
                open_edges[source] -= 1
                if not open_edges[source]:
                    queue.append(source)
        return found

    @functools.cached_property
    def _sources(self) -> list[list[int]]:
        return _sources(self.edges)


ANY_TEXT = Language([[(EVERYTHING, 0)]], [True])


def explore[T: Hashable](
    start: T, moves: Callable[[T], Iterable[tuple[Charset, T]]], accepts: Callable[[T], bool], budget: Budget
) -> Language:
    """The language of a deterministic automaton that is given by its rules."""
    states = [start]
    numbers = {start: 0}
    edges: list[Edges] = []
    for state in states:
        edges.append([])
        for members, target in moves(state):
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            edges[-1].append((members, numbers[target]))
        budget.spend(sum(_STEPS_PER_EDGE + len(members) // 8 for members, _ in edges[-1]))
    return _smallest(edges, [accepts(state) for state in states])


def combined(inside: Sequence[Language], outside: Sequence[Language], budget: Budget) -> Language:
    """The texts that are in all of the first languages, and in none of the second."""
    inside = [language for language in inside if language is not ANY_TEXT] or [ANY_TEXT]
    languages = [*inside, *filter(None, outside)]
    if not all(inside):
        return Language([], [])
    if len(languages) == 1:
        return languages[0]

    def moves(states: tuple[int, ...]) -> Iterable[tuple[Charset, tuple[int, ...]]]:
        edges = [
            (index, *edge) for index, state in enumerate(states) if state >= 0 for edge in languages[index].edges[state]
        ]
        for members, bits in charsets.partition(tuple(members for _, members, _ in edges)):
            budget.spend(len(edges) // 4 + len(states) // 8)
            targets = [-1] * len(states)
            for place, (index, _, target) in enumerate(edges):
                if bits >> place & 1:
                    targets[index] = target
            if -1 not in targets[: len(inside)]:
                yield members, tuple(targets)

    def accepts(states: tuple[int, ...]) -> bool:
        ends = [state >= 0 and language.accepting[state] for language, state in zip(languages, states, strict=True)]
        return all(ends[: len(inside)]) and not any(ends[len(inside) :])

    return explore((0,) * len(languages), moves, accepts, budget)


def of_texts(texts: Iterable[str], budget: Budget) -> Language:
    def moves(rests: frozenset[str]) -> Iterable[tuple[Charset, frozenset[str]]]:
        budget.spend(sum(1 + len(rest) // 256 for rest in rests))
        by_first = defaultdict(set)
        for rest in sorted(rests - {""}):
            by_first[rest[0]].add(rest[1:])
        return [(charsets.of_text(first), frozenset(tails)) for first, tails in by_first.items()]

    return explore(frozenset(texts), moves, lambda rests: "" in rests, budget)


def of_lengths(low: int, high: int | None, budget: Budget) -> Language:
    def moves(count: int) -> list[tuple[Charset, int]]:
        if high is None:
            return [(EVERYTHING, min(count + 1, low))]
        return [(EVERYTHING, count + 1)] if count < high else []

    return explore(0, moves, lambda count: count >= low, budget)


def shortest_matches(language: Language, budget: Budget) -> Language:
    """Its texts that no other begins."""
    ends = language.accepting
    return language and explore(0, lambda state: [] if ends[state] else language.edges[state], ends.__getitem__, budget)


def _sources(edges: list[Edges]) -> list[list[int]]:
    sources: list[list[int]] = [[] for _ in edges]
    for state, own in enumerate(edges):
        for _, target in own:
            sources[target].append(state)
    return sources


def _smallest(edges: list[Edges], accepting: list[bool]) -> Language:
    sources = _sources(edges)
    queue = [state for state, accepts in enumerate(accepting) if accepts]
    useful = set(queue)
    for state in queue:
        new = set(sources[state]) - useful
        useful |= new
        queue += new
    if 0 not in useful:
        return Language([], [])

    edges = [[edge for edge in own if edge[1] in useful] for own in edges]
    block_of = _equivalent_states(edges, accepting, useful)
    firsts: dict[int, int] = {}
    for state in sorted(useful):
        firsts.setdefault(block_of[state], state)
    numbers = {block: number for number, block in enumerate(firsts)}
    merged = []
    for state in firsts.values():
        by_target = defaultdict(list)
        for members, target in edges[state]:
            by_target[numbers[block_of[target]]].append(members)
        merged.append([(charsets.union(*sets), target) for target, sets in by_target.items()])
    return Language(merged, [accepting[state] for state in firsts.values()])


def _equivalent_states(edges: list[Edges], accepting: list[bool], states: set[int]) -> list[int]:
    """A number for each state, equal where the same texts can follow. Hopcroft's algorithm."""
    sets = tuple(dict.fromkeys(members for own in edges for members, _ in own))
    columns = dict.fromkeys(sets, 0)
    for column, (_, bits) in enumerate(charsets.partition(sets)):
        while bits:
            columns[sets[bits.bit_length() - 1]] |= 1 << column
            bits ^= 1 << bits.bit_length() - 1
    # For each state, the states that lead to it, with a bit for each column by which they do.
    sources: list[dict[int, int]] = [defaultdict(int) for _ in edges]
    for source, own in enumerate(edges):
        for members, target in own:
            sources[target][source] |= columns[members]

    block_of = [int(accepts) for accepts in accepting]
    blocks = [{state for state in states if block_of[state] == block} for block in (0, 1)]
    pending = {0, 1}
    while pending:
        entering: dict[int, int] = defaultdict(int)
        for target in blocks[pending.pop()]:
            for source, bits in sources[target].items():
                entering[source] |= bits
        groups: dict[Any, set[int]] = defaultdict(set)
        for source, bits in entering.items():
            groups[block_of[source], bits].add(source)
        for (block, _), group in groups.items():
            if len(group) == len(blocks[block]):
                continue
            blocks[block] -= group
            for state in group:
                block_of[state] = len(blocks)
            pending.add(len(blocks) if block in pending or len(group) <= len(blocks[block]) else block)
            blocks.append(group)
    return block_of
