"""Fair shares of something scarce, between groups that nest: clients, then a client's users, then a user's requests.

A group is a tuple of names, the widest first. Siblings get equal shares of their parent's, so a client gains nothing
by splitting its work over more requests, or over more users of its own making.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Protocol

type Group = tuple[Hashable, ...]
type _Node = collections.OrderedDict[Hashable, _Node | None]  # a member has None, and an inner group a node

_OWN = object()  # a group's own members take one share, beside the groups within it
_RANKED = object()  # in a queue, a group's narrowest groups that have a priority, by that


class Member(Hashable, Protocol):
    @property
    def group(self) -> Group: ...


class Shares[T: Member]:
    """How much each group holds. A member counts as the narrowest group, within its own."""

    def __init__(self, weights: Mapping[T, int]) -> None:
        self._weights: dict[T, int] = {}
        self._ranks: dict[T, int] = {}
        self._loads = collections.Counter[Group]()
        self._members = collections.defaultdict[Group, dict[T, None]](dict)  # oldest first
        self._arrivals = itertools.count()
        self._children = collections.defaultdict[Group, set[Group]](set)
        for member, weight in weights.items():
            self.add(member, weight)

    def __len__(self) -> int:
        return len(self._weights)

    def add(self, member: T, weight: int) -> None:
        self._weights[member] = weight
        self._ranks[member] = next(self._arrivals)
        for group in _lineage(member):
            self._loads[group] += weight
            self._members[group][member] = None
            self._children[group[:-1]].add(group)

    def discard(self, member: T) -> None:
        weight = self._weights.pop(member, None)
        if weight is None:
            return
        del self._ranks[member]
        for group in reversed(_lineage(member)):
            self._loads[group] -= weight
            del self._members[group][member]
            if not self._members[group]:
                del self._members[group], self._loads[group]
                self._children.pop(group, None)
                self._children[group[:-1]].remove(group)

    def without(self, member: T) -> "Shares[T]":
        return Shares({each: weight for each, weight in self._weights.items() if each is not member})

    def load(self, group: Group) -> int:
        return self._loads[group]

    def most_spare(self, group: Group = ()) -> T:
        """The member that can best be spared: the newest, of the group that would still hold most."""
        while children := self._children.get(group):
            group = max(children, key=self._spare)
        return self._newest(group)

    def displaced_by(self, newcomer: T, weight: int) -> T | None:
        """A member that holds what is the newcomer's by right.

        Its group keeps at least as much as the newcomer's then has, so it has no claim to take that back. A group that
        has nothing may take more, so long as the other keeps something.
        """
        for own in _lineage(newcomer)[:-1]:
            rivals = self._children.get(own[:-1], set()) - {own}
            if rivals:
                rival = max(rivals, key=self._spare)
                member = self.most_spare(rival)
                kept = self._loads[rival] - self._weights[member]
                if kept >= self._loads[own] + weight or (kept and not self._loads[own]):
                    return member
        return None

    def holds_more(self, member: T, other: T) -> bool:
        """Whether the first one's side holds more, where their groups part."""
        if member.group == other.group:
            return False
        parted = (pair for pair in zip(_lineage(member), _lineage(other), strict=False) if pair[0] != pair[1])
        one, two = next(parted)
        return self._loads[one] > self._loads[two]

    def _newest(self, group: Group) -> T:
        return next(reversed(self._members[group]))

    def _spare(self, group: Group) -> tuple[int, int]:
        newest = self._newest(group)
        return self._loads[group] - self._weights[newest], self._ranks[newest]


class FairQueue[T: Member]:
    """The group that holds least goes first, and equals take turns. Within a group, members keep their order.

    A priority goes before all that, between groups that differ only in their last name. So it moves nobody ahead of
    another client.
    """

    def __init__(self) -> None:
        self._members: dict[Hashable, T] = {}
        self._paths: dict[T, Group] = {}
        self._root: _Node = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[T]:
        return self.in_order(Shares({}))

    def add(self, member: T, priority: int = 0, *, first: bool = False) -> None:
        group = member.group
        path = (*group[:-1], _RANKED, priority, *group[-1:], _OWN, member) if priority else _path(member)
        self._members[member] = member
        self._paths[member] = path
        node = self._root
        for name in path[:-1]:
            child = node.setdefault(name, collections.OrderedDict())
            assert child is not None
            if first:
                node.move_to_end(name, last=False)
            node = child
        node[member] = None
        node.move_to_end(member, last=not first)

    def discard(self, member: T) -> None:
        """If it was here, its groups have had their turn."""
        if self._members.pop(member, None) is not None:
            _remove(self._root, self._paths.pop(member))

    def in_order(self, shares: Shares[T], *, heads: bool = False) -> Iterator[T]:
        """With `heads`, only the first of each group. The queue must not change meanwhile."""
        return self._walk(self._root, (), shares, heads)

    def _walk(self, node: _Node, group: Group, shares: Shares[T], heads: bool) -> Iterator[T]:
        ranked: Any = node.get(_RANKED)
        for priority in sorted([0, *ranked]) if ranked else [0]:
            yield from self._walk_equals(ranked[priority] if priority else node, group, shares, heads)

    def _walk_equals(self, node: _Node, group: Group, shares: Shares[T], heads: bool) -> Iterator[T]:
        # Few groups hold anything, and thousands may wait, so only the former are sorted.
        holders = []
        for name, child in node.items():
            if name is _RANKED:
                continue
            if child is None:
                yield self._members[name]
                if heads:
                    break
            elif shares.load((*group, name)):
                holders.append(((*group, name), child))
            else:
                yield from self._walk(child, (*group, name), shares, heads)
        for inner, child in sorted(holders, key=lambda holder: shares.load(holder[0])):
            yield from self._walk(child, inner, shares, heads)


def _path(member: Member) -> Group:
    return (*member.group, _OWN, member)


def _lineage(member: Member) -> list[Group]:
    path = _path(member)
    return [path[:depth] for depth in range(1, len(path) + 1)]


def _remove(node: _Node, path: Group) -> None:
    child = node.pop(path[0])
    if child is not None:
        _remove(child, path[1:])
    if child:
        node[path[0]] = child
