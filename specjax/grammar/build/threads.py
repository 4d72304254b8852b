"""The ways in which a text can be read so far, and when their calls can move to the stack."""

from collections import defaultdict
from typing import Any

from specjax.grammar.build.nfa import END
from specjax.grammar.expressions import UNBOUNDED, Rule

# A rule, the node to go on at when it ends, and its count. A thread's first call is the frame on top of the stack. The
# count of that one is in the frame, so in its place stand the bounds and the addition that the next byte brings.
type Call = tuple[Rule, int, Any]
type Thread = tuple[int, tuple[Call, ...]]  # a node, and calls from the outermost in

IN_FRAME = (0, UNBOUNDED, 0)
# A frame that only one rule is in need not know which. So rules that end alike, as all objects do, share those states.
SOLE_RULE = Rule("a value", closed=True)
FRESH = -1  # as the count of a closed rule that has no counter: the last byte was its first


def split_at_a_call(
    threads: list[Thread], closed: set[Rule]
) -> tuple[list[Thread], frozenset[tuple[Rule, Thread]], int] | None:
    """The threads as a new frame sees them, those that go on when each rule ends, and the frame's count."""
    fresh = [next((index for index, call in enumerate(calls) if call[2] == FRESH), 0) for _, calls in threads]
    if all(fresh):
        return (*_split(threads, fresh), 0)
    for rule, _, count in threads[0][1][1:]:
        if rule not in closed:
            continue
        depths = [
            next((index for index, call in enumerate(calls) if index and call[0] is rule and call[2] == count), 0)
            for _, calls in threads
        ]
        if all(depths):
            inside, callers = _split(threads, depths)
            # Otherwise they entered the rule at different bytes.
            if len(inside) * len(callers) == len(set(aged(threads))):
                return inside, callers, max(count, 0)
    return None


def _split(threads: list[Thread], depths: list[int]) -> tuple[list[Thread], frozenset[tuple[Rule, Thread]]]:
    inside: dict[Thread, None] = {}
    callers = set()
    rules = {calls[depth][0] for (_, calls), depth in zip(threads, depths, strict=True)}
    for (node, calls), depth in zip(aged(threads), depths, strict=True):
        rule, then, _ = calls[depth]
        rule = SOLE_RULE if len(rules) == 1 and not rule.is_guess else rule
        inside[node, ((rule, END, IN_FRAME), *calls[depth + 1 :])] = None
        callers.add((rule, (then, calls[:depth])))
    return list(inside), frozenset(callers)


def aged(threads: list[Thread]) -> list[Thread]:
    return [
        (node, tuple((call[0], call[1], 0) if call[2] == FRESH else call for call in calls)) for node, calls in threads
    ]


def with_one_counter(threads: list[Thread]) -> list[Thread]:
    """A frame has one counter, so rules that differ are counted in states. Past their limit, one reading must do.

    That is one with no counter if there is any, since it has no bound, and otherwise the first.
    """
    overdue = [
        next((call for call in calls[1:] if 0 < call[0].counted_in_states < call[2]), None) for _, calls in threads
    ]
    if not any(overdue):
        return threads
    readings = defaultdict(list)
    for thread, call in zip(threads, overdue, strict=True):
        readings[call and (call[0], call[2])].append(thread)
    return readings.get(None) or next(iter(readings.values()))
