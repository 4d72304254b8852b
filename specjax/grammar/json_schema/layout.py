"""The brackets, commas and whitespace of objects and arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specjax.grammar.expressions import (
    UNBOUNDED,
    Count,
    Expression,
    Graph,
    Repeat,
    Rule,
    choice,
    one_of,
    optional,
    series,
)
from specjax.grammar.limits import Budget

MAX_INDENT = 32

_LINE = series(b"\n", Repeat(one_of(b" \t"), 0, MAX_INDENT))
_GAP = choice([b"", b" ", _LINE])
_COLON = series(b":", optional(b" "))
_COUNTED_IN_STATES = 4

# With the quote that ends it, an indent is a closed rule, whose states all objects share.
_TO_QUOTE = choice([b'"', b' "', Rule("an indent", series(_LINE, b'"'), closed=True)])
_MOST_OTHERS = 32  # beside named properties, where maxProperties has them counted
MAX_IN_ANY_ORDER = 6


def fill_object(
    rule: Rule,
    named: Sequence[tuple[bytes, Expression, bool]],
    others: Sequence[tuple[Expression, Expression]],
    counts: tuple[int, int | None],
    budget: Budget,
) -> None:
    """`named` are a quoted name, a value and whether it is required. Any `others`, a string and a value, follow them.

    Others may repeat a name, so only the first counts towards the least number of properties.
    """
    low, high = counts
    other = series(_GAP, choice(series(name, _COLON, value) for name, value in others))
    if not named:
        _fill_list(rule, b"{}", [], other, low, high)
        return
    if high is not None:
        high = min(high, len(named) + _MOST_OTHERS) if others or high < len(named) else None
    last_required = max((index for index, (_, _, required) in enumerate(named) if required), default=-1)

    def one_more(count: int) -> int:
        return min(count + 1, low) if high is None else count + 1

    def edges(node: tuple[str, int, int]) -> Iterator[tuple[Expression, Any]]:
        """A node is at the start, after a member or within a name. It has the next index, and the members so far."""
        place, index, count = node
        if place == "name":
            name, value, required = named[index]
            yield series(name[1:], _COLON, value), ("after", index + 1, one_more(count))
            if not required and index + 1 < len(named):
                yield b"", ("name", index + 1, count)
            return
        comma = b"," if place == "after" else b""
        has_room = high is None or count < high
        if has_room and index < len(named):
            yield series(comma, _TO_QUOTE), ("name", index, count)
        if has_room and others and index > last_required and count + 1 >= low:
            yield series(comma, other), ("after", len(named), one_more(count))
        if index > last_required and count >= low:
            yield series(_GAP if comma else b"", b"}"), None

    rule.body = series(b"{", _graph(("start", 0, 0), edges, budget))


def fill_array(rule: Rule, heads: Sequence[Expression], item: Expression, low: int, high: int | None) -> None:
    _fill_list(rule, b"[]", [series(_GAP, head) for head in heads], series(_GAP, item), low, high)


def fill_set(rule: Rule, items: Sequence[bytes], low: int, high: int | None, budget: Budget) -> None:
    """An array that has each of these at most once. Unless they are few, they keep their order."""
    are_strings = all(item.startswith(b'"') for item in items)
    in_any_order = len(items) <= MAX_IN_ANY_ORDER
    high = high if high is not None and high < len(items) else None

    def edges(node: tuple[str, Any, int]) -> Iterator[tuple[Expression, Any]]:
        """A node has the indices that are left, and the number of items so far."""
        place, left, count = node
        if place == "item":
            more = min(count + 1, low) if high is None else count + 1
            for index in left if in_any_order else left[:1]:
                rest = tuple(each for each in left if each != index) if in_any_order else left[1:]
                yield items[index][are_strings:], ("after", rest, more)
            if left and not in_any_order:
                yield b"", ("item", left[1:], count)
            return
        comma = b"," if place == "after" else b""
        if left and (high is None or count < high):
            yield series(comma, _TO_QUOTE if are_strings else _GAP), ("item", left, count)
        if count >= low:
            yield series(_GAP if comma else b"", b"]"), None

    rule.body = series(b"[", _graph(("start", range(len(items)), 0), edges, budget))


def _fill_list(
    rule: Rule, brackets: bytes, heads: Sequence[Expression], item: Expression, low: int, high: int | None
) -> None:
    """The heads, as many as there is room for, and then items."""
    heads = heads[:high]
    has_items = high is None or high > len(heads)
    is_counted = has_items and (low > len(heads) + 1 or (high is not None and high > len(heads) + 1))
    one_more: Expression = b""
    enough: Expression = b""
    if is_counted:
        rule.counted_in_states = _COUNTED_IN_STATES
        least = max(low - len(heads), 0)
        one_more = Count(1, enough=least) if high is None else Count(1, high=min(high - len(heads) - 1, UNBOUNDED))
        enough = Count(0, least)

    nodes: list[list[tuple[Expression, int | None]]] = []
    for index in range(len(heads) + 1):
        comma = b"," if index else b""
        nodes.append([(series(_GAP if index else b"", brackets[1:]), None)] if index >= low else [])
        if index < len(heads):
            nodes[-1].append((series(comma, heads[index]), index + 1))
        elif has_items:
            nodes[-1].append((series(one_more, comma, item), index + 1))
    nodes.append([(series(enough, _GAP, brackets[1:]), None)])
    if is_counted or high is None:
        nodes[-1].append((series(one_more, b",", item), len(heads) + 1))
    rule.body = series(brackets[:1], Graph(nodes))


def _graph[T](start: T, edges: Callable[[T], Iterator[tuple[Expression, T | None]]], budget: Budget) -> Graph:
    nodes = [start]
    numbers = {start: 0}
    found: list[list[tuple[Expression, int | None]]] = []
    for node in nodes:
        found.append([])
        for expression, target in edges(node):
            budget.spend(8)
            if target is not None and target not in numbers:
                numbers[target] = len(nodes)
                nodes.append(target)
            found[-1].append((expression, None if target is None else numbers[target]))
    return Graph(found)
