"""Expressions as a graph of nodes, less those from which no text can be finished."""

import dataclasses
import string
from collections import defaultdict
from typing import Any

from specjax.grammar.expressions import Byte, Choice, Count, Expression, Graph, Repeat, Rule, Series, WordBreak, one_of
from specjax.grammar.limits import Budget

# A node is its kind, an argument, and the next node.
READ = 0  # the bytes, a bit for each
FORK = 1  # the next nodes
CALL = 2  # a rule
COUNT = 3  # a `Count`
BREAK = 4  # a `WordBreak`
RETURN = 5

END = 0  # the one node that returns


MAX_BOUNDED_DEPTH = 3
WORD_BYTES = one_of(f"{string.ascii_letters}{string.digits}_".encode()).members


@dataclasses.dataclass(frozen=True)
class Findings:
    """What an attempt to make the graph deterministic has shown of its rules."""

    opened: frozenset[Rule] = frozenset()  # those that were taken for closed, and are not
    bounded: frozenset[Rule] = frozenset()  # those that a stack cannot follow into themselves


_NO_FINDINGS = Findings()


class Nfa:
    """`alphabet` has a bit for each byte that may be read.

    Within a call of a bounded rule, all rules are copies of the next depth, up to the next closed one.
    """

    def __init__(self, root: Rule, alphabet: int, budget: Budget, findings: Findings = _NO_FINDINGS) -> None:
        self.nodes: list[tuple[int, Any, int]] = [(RETURN, None, END)]
        self.entries: dict[Rule, int] = {}
        self.originals = {root: root}
        self.closed: set[Rule] = set()
        self.has_breaks = False
        self._outside_words: dict[int, int] = {}
        self._alphabet = alphabet
        self._budget = budget
        self._findings = findings
        self._built: dict[tuple[Expression, int, int], int] = {}
        self._copies = {(root, 0): root}
        self._unbuilt = [(root, 0)]
        for rule, depth in self._unbuilt:
            self._depth = depth
            self.entries[rule] = self._build(rule.body, END)
        self.is_empty = self.entries[root] not in self._prune()

    def outside_words(self, node: int) -> int:
        """A node that reads what this one does, but for the bytes of words."""
        if node not in self._outside_words:
            _, members, then = self.nodes[node]
            self._outside_words[node] = self._add(READ, members & ~WORD_BYTES, then) if members & WORD_BYTES else node
        return self._outside_words[node]

    def _add(self, kind: int, argument: Any, then: int = END) -> int:
        self.nodes.append((kind, argument, then))
        return len(self.nodes) - 1

    def _build(self, expression: Expression, then: int) -> int:
        """The node from which the expression leads to `then`."""
        key = expression, then, self._depth
        if key not in self._built:
            self._built[key] = self._new(expression, then)
        self._budget.spend(3)
        return self._built[key]

    def _new(self, expression: Expression, then: int) -> int:
        match expression:
            case bytes():
                self._budget.spend(2 * len(expression))
                for byte in reversed(expression):
                    then = self._add(READ, 1 << byte & self._alphabet, then)
                return then
            case Series():
                for part in reversed(expression.parts):
                    then = self._build(part, then)
                return then
            case Choice():
                return self._add(FORK, [self._build(option, then) for option in expression.options])
            case Byte():
                return self._add(READ, expression.members & self._alphabet, then)
            case Rule():
                return self._call(expression, then)
            case Count():
                return self._add(COUNT, expression, then)
            case WordBreak():
                self.has_breaks = True
                return self._add(BREAK, expression, then)
            case Repeat():
                return self._repeat(expression, then)
            case Graph():
                forks = [self._add(FORK, []) for _ in expression.edges]
                for fork, edges in zip(forks, expression.edges, strict=True):
                    self.nodes[fork][1].extend(
                        self._build(edge, then if to is None else forks[to]) for edge, to in edges
                    )
                return forks[0]

    def _call(self, rule: Rule, then: int) -> int:
        is_closed = rule.closed and rule not in self._findings.opened
        depth = 0 if is_closed else self._depth + (rule in self._findings.bounded and then != END)
        if depth > MAX_BOUNDED_DEPTH:
            return self._add(FORK, [])
        if (rule, depth) not in self._copies:
            copy = self._copies[rule, depth] = dataclasses.replace(rule) if depth else rule
            self.originals[copy] = rule
            self.closed |= {rule} if is_closed else set()
            self._unbuilt.append((copy, depth))
        return self._add(CALL, self._copies[rule, depth], then)

    def _repeat(self, repeat: Repeat, then: int) -> int:
        node = then
        if repeat.high is None:
            node = self._add(FORK, [then])
            self.nodes[node][1].append(self._build(repeat.body, node))
        else:
            for _ in range(repeat.high - repeat.low):
                node = self._add(FORK, [then, self._build(repeat.body, node)])
        for _ in range(repeat.low):
            node = self._build(repeat.body, node)
        return node

    def _prune(self) -> set[int]:
        """Take the dead nodes out of the forks, and return the others."""
        waiting = defaultdict(list)
        missing = [1] * len(self.nodes)
        for node, (kind, argument, then) in enumerate(self.nodes):
            if kind == FORK:
                for option in argument:
                    waiting[option].append(node)
            elif kind == CALL:
                missing[node] = 2
                waiting[self.entries[argument]].append(node)
                waiting[then].append(node)
            elif argument:
                waiting[then].append(node)
        alive = [END]
        for node in alive:
            for source in waiting.get(node, ()):
                missing[source] -= 1
                if not missing[source]:
                    alive.append(source)
        kept = set(alive)
        if len(kept) < len(self.nodes):
            for kind, argument, _ in self.nodes:
                if kind == FORK:
                    argument[:] = [option for option in argument if option in kept]
        return kept
