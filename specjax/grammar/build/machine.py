"""A grammar as a deterministic pushdown automaton over bytes, with a counter in each frame of its stack.

A state is a set of *threads*, as in the subset construction. A thread is a node, and the calls that it is inside. Calls
stay in the state while threads differ on them. Once all threads are inside closed rules that began at one byte, what
lies outside those moves to the stack, and so a rule has the same states wherever it is called, itself included.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from specjax.errors import RequestError
from specjax.grammar.build.nfa import BREAK, CALL, END, FORK, MAX_BOUNDED_DEPTH, READ, WORD_BYTES, Findings, Nfa
from specjax.grammar.build.threads import FRESH, IN_FRAME, Call, Thread, aged, split_at_a_call, with_one_counter
from specjax.grammar.expressions import ALL_BYTES, UNBOUNDED, Count, Rule
from specjax.grammar.limits import MAX_STATES, Budget, too_large

_MOST_PENDING = 8  # calls of one closed rule in a thread
_MOST_REPEATED_CALLS = 3  # in a thread of a machine that has no stack


class Edge(NamedTuple):
    """What a byte does, in this order. A byte that pops has no target: the frame's site and the exit decide that."""

    low: int  # the counter must be within these
    high: int
    add: int
    site: int  # of the frame to push, or -1
    counter: int  # at which that frame's counter starts
    exit: int  # by which to pop, or -1
    target: int


@dataclasses.dataclass(frozen=True)
class Machine:
    """State 0 is the start."""

    kinds: Int32[np.ndarray, " 256"]  # bytes that act alike in every state are of one kind
    table: Int32[np.ndarray, "S kinds"]  # an edge, or -1
    edges: Int32[np.ndarray, "E 7"]  # the fields of `Edge`
    returns: Int32[np.ndarray, " R"]  # at a site plus an exit, the state after the pop
    accepting: Bool[np.ndarray, " S"]
    parts: list[Rule | None]  # for each state, the marked rule that it is in
    bounded: Sequence[str] = ()  # the names of the rules whose nesting is cut off


def machine_of(root: Rule, alphabet: int, budget: Budget, *, stack: bool, marked: tuple[Rule, ...]) -> Machine:
    """Without a `stack`, every count is a state and recursion is cut off.

    The root calls the `marked` rules. A text that has entered the first of them is read in no other way.
    """
    findings = Findings()
    while not (nfa := Nfa(root, alphabet, budget, findings)).is_empty:
        try:
            machine = _Builder(nfa, stack, marked, budget).build(root)
            return dataclasses.replace(machine, bounded=sorted({rule.name for rule in findings.bounded}))
        except _NotClosedError as error:
            findings = dataclasses.replace(findings, opened=findings.opened | error.rules)
        except _TooDeepError as error:
            rule = nfa.originals[error.rules[-1]]
            if rule in findings.bounded or rule in nfa.closed:  # closed rules on the way did not get their frames
                findings = dataclasses.replace(findings, opened=findings.opened | nfa.closed.intersection(error.rules))
            findings = dataclasses.replace(findings, bounded=findings.bounded | {rule})
    is_spelling = not Nfa(root, ALL_BYTES, budget, findings).is_empty
    cause = "The model's tokens cannot spell any text that fits" if is_spelling else "No text fits"
    raise RequestError(f"{cause} the grammar.")


class _NotClosedError(Exception):
    def __init__(self, rules: frozenset[Rule]) -> None:
        self.rules = rules


class _TooDeepError(Exception):
    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules  # that a thread is inside, the last of which comes too often


@dataclasses.dataclass(eq=False)
class _Group:
    """Rules that are called together. An exit is a set of them that end at the same byte."""

    rules: frozenset[Rule]
    exits: dict[frozenset[Rule], int] = dataclasses.field(default_factory=dict)
    sites: list["_Site"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class _Site:
    number: int
    caller: _Group | None
    callers: frozenset[tuple[Rule, Thread]]  # the threads that go on when each rule ends
    returns: list[int] = dataclasses.field(default_factory=list)  # a state for each exit


class _Builder:
    """The group of a state is that of the frame on top of the stack, or None at the bottom."""

    def __init__(self, nfa: Nfa, stack: bool, marked: tuple[Rule, ...], budget: Budget) -> None:
        self._nfa = nfa
        self._nodes = nfa.nodes
        self._entries = nfa.entries
        self._closed = nfa.closed
        self._stack = stack
        self._marked = marked
        self._budget = budget
        self._states: list[tuple[_Group | None, list[Thread], bool]] = []
        self._state_numbers: dict[Any, int] = {}
        self._edges: list[Edge] = []
        self._edge_numbers: dict[Any, int] = {}
        self._groups: dict[frozenset[Rule], _Group] = {}
        self._sites: dict[Any, _Site] = {}

    def build(self, root: Rule) -> Machine:
        self._state(None, *self._closure([(self._entries[root], ((root, END, IN_FRAME),))]))
        sets: dict[int, int] = {}
        moves: list[int] = []
        for state, (group, threads, _) in enumerate(self._states):
            for members, after in self._by_byte(threads):
                word = members & WORD_BYTES if self._nfa.has_breaks else 0
                if word:
                    moves += state, sets.setdefault(word, len(sets)), self._edge(group, after, in_word=True)
                if others := members & ~word:
                    moves += state, sets.setdefault(others, len(sets)), self._edge(group, after, in_word=False)
        return self._arrays(list(sets), np.array(moves, np.int32).reshape(-1, 3))

    def _by_byte(self, threads: list[Thread]) -> Iterable[tuple[int, list[Thread]]]:
        """Sets of bytes that have no member in common, and the threads after a byte of each."""
        after: dict[int, list[Thread]] = {}
        for node, calls in threads:
            _, members, then = self._nodes[node]
            after.setdefault(members, []).append((then, calls))
        self._budget.spend(4 + len(threads))
        if len(after) == 1:
            return after.items()
        blocks: dict[int, list[Thread]] = {}
        covered = 0
        for members, own in after.items():
            if members & covered:
                self._budget.spend(len(blocks) // 4)
                for block in [block for block in blocks if block & members]:
                    others = blocks.pop(block)
                    blocks[block & members] = others + own
                    if block & ~members:
                        blocks[block & ~members] = others
            if members & ~covered:
                blocks[members & ~covered] = own
            covered |= members
        return blocks.items()

    def _edge(self, group: _Group | None, threads: list[Thread], *, in_word: bool) -> int:
        key = group, threads[0] if len(threads) == 1 else frozenset(threads), in_word
        self._budget.spend(2 + len(threads) // 2)
        if key not in self._edge_numbers:
            edge = self._new_edge(group, threads, in_word)
            self._edge_numbers[key] = len(self._edges)
            self._edges.append(edge)
        return self._edge_numbers[key]

    def _new_edge(self, group: _Group | None, threads: list[Thread], in_word: bool) -> Edge:
        self._budget.spend(4 + 2 * len(threads))
        (low, high, add), threads = _settle_counter(threads)
        if self._stack and any(len(calls) > 1 for _, calls in threads):
            threads = with_one_counter(threads)
            if split := split_at_a_call(threads, self._closed):
                inside, callers, count = split
                ready, ended = self._closure(inside, in_word)
                if not ended:
                    callee = self._group(frozenset(rule for rule, _ in callers))
                    site = self._site(callee, group, callers)
                    return Edge(low, high, add, site.number, count, -1, self._state(callee, ready, ended))
            threads = aged(threads)
        ready, ended = self._closure(threads, in_word)
        if group and ended and not ready:
            return Edge(low, high, add, -1, 0, self._exit(group, ended), -1)
        return Edge(low, high, add, -1, 0, -1, self._state(group, ready, ended))

    def _closure(self, threads: list[Thread], in_word: bool = False) -> tuple[list[Thread], frozenset[Rule]]:
        """The threads that these become before they read a byte, and the rules of the frame that can end here."""
        if len(threads) == 1 and self._nodes[threads[0][0]][0] == READ:
            return threads, frozenset()
        ready = []
        at_breaks: list[Thread] = []
        ended = set()
        seen = set()
        pending = threads[::-1]
        while pending:
            thread = pending.pop()
            if thread in seen:
                continue
            seen.add(thread)
            node, calls = thread
            kind, argument, then = self._nodes[node]
            if kind == READ:
                ready.append(thread)
            elif kind == FORK:
                pending += [(option, calls) for option in reversed(argument)]
            elif kind == CALL:
                self._budget.spend(1 + len(calls) // 2)
                if called := self._called(calls, argument, then):
                    pending.append((self._entries[argument], called))
            elif kind == BREAK:
                (at_breaks if in_word else pending).append((then, calls))
            elif node != END:
                if counted := _counted(calls[-1], argument):
                    pending.append((then, (*calls[:-1], counted)))
            elif len(calls) > 1:
                pending.append((calls[-1][1], calls[:-1]))
            else:
                ended.add(calls[0][0])
        self._budget.spend(2 + len(seen))
        if at_breaks:
            more, also_ended = self._closure(at_breaks)
            narrowed = ((self._nfa.outside_words(node), calls) for node, calls in more)
            ready += [thread for thread in narrowed if self._nodes[thread[0]][1] and thread not in seen]
            ended |= also_ended
        return ready, frozenset(ended)

    def _called(self, calls: tuple[Call, ...], rule: Rule, then: int) -> tuple[Call, ...] | None:
        is_closed = rule in self._closed
        if then == END and not is_closed and not rule.counted_in_states and rule not in self._marked:
            return calls  # a tail call, which needs no way back
        rules = [call[0] for call in calls]
        if not self._stack:
            nested = [each for each in (*rules, rule) if each.closed]
            if len(nested) - len(set(nested)) > _MOST_REPEATED_CALLS:
                return None
        if rules[1:].count(rule) >= (_MOST_PENDING if rule.closed and not rule.is_guess else MAX_BOUNDED_DEPTH + 1):
            if self._stack:
                raise _TooDeepError([*rules[1:], rule])
            return None
        is_fresh = is_closed and self._stack and not rule.counted_in_states
        return (*calls, (rule, then, FRESH if is_fresh else 0))

    def _state(self, group: _Group | None, ready: list[Thread], ended: frozenset[Rule]) -> int:
        if group and ended:
            raise _NotClosedError(ended)
        if self._marked and not group and (inside := [each for each in ready if _outermost(each) is self._marked[0]]):
            ready, ended = inside, frozenset()
        key = group, ready[0] if len(ready) == 1 else frozenset(ready), bool(ended)
        if key not in self._state_numbers:
            if len(self._states) == MAX_STATES - 1:
                raise too_large(f"it has more than {MAX_STATES:,} states")
            self._state_numbers[key] = len(self._states)
            self._states.append((group, ready, bool(ended)))
        return self._state_numbers[key]

    def _group(self, rules: frozenset[Rule]) -> _Group:
        if rules not in self._groups:
            self._groups[rules] = _Group(rules)
        return self._groups[rules]

    def _site(self, callee: _Group, caller: _Group | None, callers: frozenset[tuple[Rule, Thread]]) -> _Site:
        if (caller, callers) not in self._sites:
            site = self._sites[caller, callers] = _Site(len(self._sites), caller, callers)
            callee.sites.append(site)
            for ended in callee.exits:
                self._add_return(site, ended)
        return self._sites[caller, callers]

    def _exit(self, group: _Group, ended: frozenset[Rule]) -> int:
        if ended not in group.exits:
            group.exits[ended] = len(group.exits)
            for site in group.sites:
                self._add_return(site, ended)
        return group.exits[ended]

    def _add_return(self, site: _Site, ended: frozenset[Rule]) -> None:
        self._budget.spend(4 + len(site.callers) // 4)
        threads = sorted((thread for rule, thread in site.callers if rule in ended), key=lambda thread: thread[0])
        site.returns.append(self._state(site.caller, *self._closure(threads)))

    def _arrays(self, sets: list[int], moves: Int32[np.ndarray, "M 3"]) -> Machine:
        packed = np.frombuffer(b"".join(members.to_bytes(32, "little") for members in sets), np.uint8)
        has = np.unpackbits(packed, bitorder="little").reshape(-1, 256).view(bool)
        numbers: dict[bytes, int] = {}
        kinds = np.array([numbers.setdefault(column.tobytes(), len(numbers)) for column in has.T], np.int32)
        table = np.full((len(self._states), len(numbers)), -1, np.int32)
        rows, columns = np.nonzero(has[:, np.unique(kinds, return_index=True)[1]][moves[:, 1]])
        table[moves[rows, 0], columns] = moves[rows, 2]

        sites = list(self._sites.values())
        starts = np.cumsum([0, *(len(site.returns) for site in sites)])
        edges = np.array(self._edges, np.int32).reshape(-1, len(Edge._fields))
        column = edges[:, Edge._fields.index("site")]
        column[column >= 0] = starts[column[column >= 0]]
        returns = np.array([state for site in sites for state in site.returns], np.int32)
        accepting = np.array([accepts for _, _, accepts in self._states])
        return Machine(kinds, table, edges, returns, accepting, [self._part(ready) for _, ready, _ in self._states])

    def _part(self, threads: list[Thread]) -> Rule | None:
        return next((rule for rule in self._marked if any(_outermost(thread) is rule for thread in threads)), None)


def _outermost(thread: Thread) -> Rule | None:
    return thread[1][1][0] if len(thread[1]) > 1 else None


def _counted(call: Call, count: Count) -> Call | None:
    rule, then, value = call
    if isinstance(value, tuple):
        low, high, add = value
        return rule, then, (max(low, count.low - add), min(high, count.high - add), add + count.add)
    if not count.low <= value <= count.high:
        return None
    return rule, then, min(value + count.add, count.enough)


def _settle_counter(threads: list[Thread]) -> tuple[tuple[int, int, int], list[Thread]]:
    """What a byte asks of the frame's counter and adds to it, and the threads with that done."""
    if all(calls[0][2] is IN_FRAME for _, calls in threads):
        return IN_FRAME, threads
    lows, highs, adds = zip(*(calls[0][2] for _, calls in threads), strict=True)
    assert len(set(adds)) == 1, "a counted rule must count the same however a text is read"
    settled = [(node, ((calls[0][0], END, IN_FRAME), *calls[1:])) for node, calls in threads]
    return (max(lows), min(*highs, UNBOUNDED), adds[0]), settled
