"""A grammar without the paths that would leave it with no way on. This works on an automaton that needs no stack."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from specjax.errors import RequestError
from specjax.grammar.automaton import CLOSER, FORCED, STATE_WIDTH, Automaton, Position, Transitions
from specjax.grammar.limits import MAX_CELLS

type StateMask = Bool[np.ndarray, " S"]

_MOST_COUNTED = 2**14  # tokens: each takes a step on the host


def usable_classes(automaton: Automaton, tokens: Bool[np.ndarray, " V"]) -> tuple[bool, ...]:
    """For each class, whether one of these tokens is in it."""
    return tuple((np.bincount(automaton.classes[tokens], minlength=automaton.classes.max() + 1) > 0).tolist())


def with_a_way_to_the_end(automaton: Automaton) -> Automaton:
    """No token leads to a state that has none. The last state is the end."""
    table = automaton.table()
    _, sources = _neighbours(table)
    queue = [len(table) - 1]
    kept = np.arange(len(table)) == queue[0]
    for state in queue:
        new = [source for source in sources[state] if not kept[source]]
        kept[new] = True
        queue += new
    if not kept[automaton.start.state]:
        raise RequestError("The model's tokens cannot spell any text that fits the grammar.")
    return _with_table(automaton, _only_to(table, kept), np.arange(len(table)), automaton.start.state)


def narrowed(
    automaton: Automaton, usable: tuple[bool, ...], early: tuple[bool, ...], min_tokens: int, room: int
) -> Automaton | None:
    """An automaton on which an output always has a next token, or None if there is none.

    The output may use the `early` classes for its first `min_tokens`, then the `usable` ones, and has `room` tokens.
    """
    table = automaton.table()
    start = automaton.start.state
    late_table = np.where(usable, table, -1)
    early_table = np.where(early, table, -1)
    alive = _endless(late_table)  # the end is endless too, as it allows EOS again
    if min_tokens >= room and _never_stuck(early_table, start):
        return automaton
    if min_tokens >= room or not alive[start]:
        # It cannot end, so it must last until its length does.
        tables = [early_table] * min(min_tokens, room) + [late_table] * (room - min_tokens)
        return _counted(automaton, table, tables)
    if not alive.all():
        table = _only_to(late_table, alive)
    early_table = _only_to(early_table, alive)
    if min_tokens and not _never_stuck(early_table, start):
        return _counted(automaton, table, [early_table] * min_tokens)
    return automaton if alive.all() else _with_table(automaton, table, np.arange(len(table)), start)


def _never_stuck(table: Transitions, start: int) -> bool:
    entered = np.append(table[table >= 0], start)
    return bool((table >= 0).any(axis=1)[entered].all())


def _neighbours(table: Transitions) -> tuple[list[list[int]], list[list[int]]]:
    """For each state, those that it leads to, and those that lead to it."""
    targets = [list(set(row[row >= 0].tolist())) for row in table]
    sources: list[list[int]] = [[] for _ in targets]
    for state, following in enumerate(targets):
        for target in following:
            sources[target].append(state)
    return targets, sources


def _endless(table: Transitions) -> StateMask:
    """The states from which some path never runs out of moves."""
    alive = (table >= 0).any(axis=1)
    if alive.all():
        return alive
    targets, sources = _neighbours(table)
    ways = [len(following) for following in targets]
    dead = np.flatnonzero(~alive).tolist()
    while dead:
        for source in sources[dead.pop()]:
            ways[source] -= 1
            if not ways[source]:
                dead.append(source)
    return np.array(ways) > 0


def _counted(automaton: Automaton, last: Transitions, tables: list[Transitions]) -> Automaton | None:
    """Token t moves by `tables[t]`, among copies of the states that are its own. Later tokens move by `last`."""
    most_states = MAX_CELLS // (last.shape[1] + STATE_WIDTH)
    layers = [np.array([automaton.start.state])]
    copies = 0
    for table in tables:
        copies += len(layers[-1])
        if copies + len(last) > most_states or len(layers) > _MOST_COUNTED:
            raise RequestError(
                f"This grammar is too large to hold open for {len(tables)} tokens. "
                "Leave out min_tokens, and allow the EOS; the grammar itself can ask for a length."
            )
        moves = table[layers[-1]]
        layers.append(np.unique(moves[moves >= 0]))
        if not layers[-1].size:
            return None

    numbers = copies + layers[-1]
    blocks = [np.where(last >= 0, last + copies, -1)]
    for step in reversed(range(len(tables))):
        moves = tables[step][layers[step]]
        blocks.append(np.where(moves >= 0, numbers[np.searchsorted(layers[step + 1], moves)], -1))
        copies -= len(moves)
        numbers = np.where((blocks[-1] >= 0).any(axis=1), copies + np.arange(len(moves)), -1)
    originals = np.concatenate([*layers[:-1], np.arange(len(last))])
    return _with_table(automaton, np.concatenate(blocks[::-1]), originals, 0)


def _only_to(table: Transitions, states: StateMask) -> Transitions:
    return np.where(states[table], table, -1)


def _with_table(automaton: Automaton, table: Transitions, originals: Int[np.ndarray, " S"], start: int) -> Automaton:
    """`originals` are the automaton's states that the table's are copies of."""
    states = automaton.states[originals]
    changed = Automaton.of_table(automaton.classes, table, states[:, FORCED], states[:, CLOSER])
    return dataclasses.replace(changed, start=Position(start), warnings=automaton.warnings)
