"""A grammar without the paths that other controls would leave with no way on."""

import numpy as np
from jaxtyping import Bool, Int32

from specjax.errors import RequestError
from specjax.grammar.automaton import MAX_CELLS, Automaton, StateMask, Transitions

_MOST_COUNTED = 2**14  # tokens: each takes a step on the host


def usable_classes(automaton: Automaton, tokens: Bool[np.ndarray, " V"]) -> tuple[bool, ...]:
    """For each class, whether one of these tokens is in it."""
    return tuple((np.bincount(automaton.classes[tokens], minlength=automaton.table.shape[1]) > 0).tolist())


def narrowed(
    automaton: Automaton, usable: tuple[bool, ...], early: tuple[bool, ...], min_tokens: int, room: int
) -> Automaton | None:
    """An automaton on which an output always has a next token, or None if there is none.

    The output may use the `early` classes for its first `min_tokens`, then the `usable` ones, and has `room` tokens.
    """
    late_table = np.where(usable, automaton.table, -1)
    early_table = np.where(early, automaton.table, -1)
    alive = _endless(late_table)  # the end is endless too, as it allows EOS again
    if min_tokens >= room and _never_stuck(early_table):
        return automaton
    if min_tokens >= room or not alive[0]:
        # It cannot end, so it must last until its length does.
        tables = [early_table] * min(min_tokens, room) + [late_table] * (room - min_tokens)
        return _counted(automaton, tables)
    pruned = automaton if alive.all() else _with_table(automaton, _only_to(late_table, alive), automaton.forced)
    early_table = _only_to(early_table, alive)
    if not min_tokens or _never_stuck(early_table):
        return pruned
    return _counted(pruned, [early_table] * min_tokens)


def _never_stuck(table: Transitions) -> bool:
    entered = np.append(table[table >= 0], 0)
    return bool((table >= 0).any(axis=1)[entered].all())


def _endless(table: Transitions) -> StateMask:
    """The states from which some path never runs out of moves."""
    alive = (table >= 0).any(axis=1)
    if alive.all():
        return alive
    targets = [np.unique(row[row >= 0]).tolist() for row in table]
    sources: list[list[int]] = [[] for _ in targets]
    for state, following in enumerate(targets):
        for target in following:
            sources[target].append(state)
    ways = [len(following) for following in targets]
    dead = np.flatnonzero(~alive).tolist()
    while dead:
        for source in sources[dead.pop()]:
            ways[source] -= 1
            if not ways[source]:
                dead.append(source)
    return np.array(ways) > 0


def _counted(automaton: Automaton, tables: list[Transitions]) -> Automaton | None:
    """Token t moves by `tables[t]`, among copies of the states that are its own. The last leads into `automaton`."""
    most_states = MAX_CELLS // (automaton.table.shape[1] + 1)
    layers = [np.array([0])]
    copies = 0
    for table in tables:
        copies += len(layers[-1])
        if copies + len(automaton.table) > most_states or len(layers) > _MOST_COUNTED:
            raise RequestError(
                f"This grammar is too large to hold open for {len(tables)} tokens. "
                "Leave out min_tokens, and allow the EOS; the grammar itself can ask for a length."
            )
        moves = table[layers[-1]]
        layers.append(np.unique(moves[moves >= 0]))
        if not layers[-1].size:
            return None

    numbers = copies + layers[-1]
    blocks = [np.where(automaton.table >= 0, automaton.table + copies, -1)]
    for step in reversed(range(len(tables))):
        moves = tables[step][layers[step]]
        blocks.append(np.where(moves >= 0, numbers[np.searchsorted(layers[step + 1], moves)], -1))
        copies -= len(moves)
        numbers = np.where((blocks[-1] >= 0).any(axis=1), copies + np.arange(len(moves)), -1)
    forced = np.concatenate([*(automaton.forced[layer] for layer in layers[:-1]), automaton.forced])
    return _with_table(automaton, np.concatenate(blocks[::-1]), forced)


def _only_to(table: Transitions, states: StateMask) -> Transitions:
    return np.where(states[table], table, -1)


def _with_table(automaton: Automaton, table: Transitions, forced: Int32[np.ndarray, " S"]) -> Automaton:
    allowed = table[np.arange(len(table)), automaton.classes[forced]] >= 0
    return Automaton(automaton.classes, table.astype(np.int32), np.where(allowed, forced, -1).astype(np.int32))
