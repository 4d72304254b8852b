"""Expressions as a graph of nodes, less those from which no text can be finished."""

from collections import defaultdict
from typing import Any

from specjax.grammar.expressions import Byte, Choice, Count, Expression, Graph, Repeat, Rule, Series
from specjax.grammar.limits import Budget

# A node is its kind, an argument, and the next node.
READ = 0  # the bytes, a bit for each
FORK = 1  # the next nodes
CALL = 2  # a rule
COUNT = 3  # a `Count`
RETURN = 4

END = 0  # the one node that returns


class Nfa:
    """`alphabet` has a bit for each byte that may be read."""

    def __init__(self, root: Rule, alphabet: int, budget: Budget) -> None:
        self.nodes: list[tuple[int, Any, int]] = [(RETURN, None, END)]
        self.entries: dict[Rule, int] = {root: END}
        self._alphabet = alphabet
        self._budget = budget
        self._built: dict[tuple[Expression, int], int] = {}
        self._rules = [root]
        for rule in self._rules:
            self.entries[rule] = self._build(rule.body, END)
        self.is_empty = self.entries[root] not in self._prune()

    def _add(self, kind: int, argument: Any, then: int = END) -> int:
        self.nodes.append((kind, argument, then))
        return len(self.nodes) - 1

    def _build(self, expression: Expression, then: int) -> int:
        """The node from which the expression leads to `then`."""
        key = expression, then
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
                if expression not in self.entries:
                    self.entries[expression] = END
                    self._rules.append(expression)
                return self._add(CALL, expression, then)
            case Count():
                return self._add(COUNT, expression, then)
            case Repeat():
                return self._repeat(expression, then)
            case Graph():
                forks = [self._add(FORK, []) for _ in expression.edges]
                for fork, edges in zip(forks, expression.edges, strict=True):
                    self.nodes[fork][1].extend(
                        self._build(edge, then if to is None else forks[to]) for edge, to in edges
                    )
                return forks[0]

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
