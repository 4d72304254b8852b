"""From a machine over bytes to an automaton over tokens."""

import numpy as np
from jaxtyping import Int, Int32

from specjax.grammar import automaton as columns
from specjax.grammar.automaton import COUNTS, EXIT, HIGH, LOW, PUSHES, TARGET, Automaton, Position, check_cells
from specjax.grammar.build.effects import STATE, Effects, Entries
from specjax.grammar.build.forced import forced_tokens
from specjax.grammar.build.machine import Edge, Machine
from specjax.grammar.build.vocabulary import NO_TEXT, Vocabulary
from specjax.grammar.expressions import UNBOUNDED
from specjax.grammar.formats import PrefixError
from specjax.grammar.limits import MAX_ACTIONS, MAX_NESTING, Budget

# Classes are in the order of their first bytes, so that those which a state allows lie close together. The many states
# around JSON's values allow just these.
_FIRST_BYTES = b']},\t\n ":[{-0123456789.tfn'
_MIXERS = np.random.default_rng(0).integers(2**64, size=STATE + 1, dtype=np.uint64)


def lift(
    machine: Machine,
    vocabulary: Vocabulary,
    budget: Budget,
    *,
    closers: Int[np.ndarray, " S"] | int = columns.IN_ANSWER,
    prefix: bytes = b"",
    ends: bool = True,
) -> Automaton:
    """It starts after `prefix`. Unless it `ends`, an EOS is a token like any other that gives no text."""
    effects = Effects(machine, budget)
    of_tokens = effects.of_tokens(vocabulary)
    order = _in_order(effects, _with_rests(effects, of_tokens), machine)
    # Class 0 is that of the EOS, and the last state the one after it.
    class_of = np.zeros(len(effects.first_kinds), np.int32)
    class_of[order] = np.arange(1, len(order) + 1)
    classes = class_of.take(of_tokens)
    if ends:
        classes[vocabulary.eos_ids] = 0
    end = len(machine.table)
    complete = np.append(np.flatnonzero(machine.accepting), end)

    entries, sizes = effects.entries(order)
    cells, actions, first_actions = _cells(entries, np.repeat(order, sizes), class_of, end + 1)
    states, packed = _bands(
        np.concatenate([complete, entries[:, STATE]]),
        np.repeat(np.arange(len(order) + 1), [len(complete), *sizes]),
        np.concatenate([np.full(len(complete), MAX_ACTIONS + end), cells]),
        end + 1,
    )
    states[:, columns.ACTIONS] = first_actions
    states[:, columns.FORCED] = np.append(forced_tokens(machine, vocabulary), vocabulary.eos_ids[0])
    states[:, columns.CLOSER] = np.append(np.broadcast_to(closers, end), columns.IN_ANSWER)
    single_bytes = _single_bytes(machine, vocabulary, classes)
    return Automaton(classes, states, packed, actions, machine.returns, _after(machine, prefix), single_bytes)


def _with_rests(effects: Effects, of_tokens: Int32[np.ndarray, " V"]) -> list[int]:
    """The tokens' effects, and those of what is left of tokens after a pop."""
    found = new = set(np.flatnonzero(np.bincount(of_tokens)).tolist())
    while new:
        entries, _ = effects.entries(list(new))
        new = set(entries[:, TARGET][entries[:, EXIT] >= 0].tolist()) - found
        found = found | new
    return sorted(found)


def _in_order(effects: Effects, used: list[int], machine: Machine) -> list[int]:
    ranks: dict[int, int] = {-1: 0}
    for kind in machine.kinds[[*_FIRST_BYTES, *range(256)]].tolist():
        ranks.setdefault(kind, len(ranks))
    return sorted(used, key=lambda effect: ranks[effects.first_kinds[effect]])


def _cells(
    entries: Entries, owners: Int[np.ndarray, " n"], class_of: Int32[np.ndarray, " effects"], count: int
) -> tuple[Int[np.ndarray, " n"], Int32[np.ndarray, "A ACTION_WIDTH"], Int[np.ndarray, " S"]]:
    """Each entry's cell; the actions, in the order of their states; and where each state's begin."""
    cells = entries[:, TARGET] + MAX_ACTIONS
    is_bounded = (entries[:, LOW] > 0) | (entries[:, HIGH] < UNBOUNDED)
    [acting] = np.nonzero(is_bounded | (entries[:, EXIT] >= 0) | (entries[:, PUSHES] > 0) | (entries[:, COUNTS] > 0))
    rows = entries.take(acting, axis=0)
    # Equal rows come together under a hash. If others fall between them, an action is merely stored twice.
    by_hash = np.argsort(rows.astype(np.uint64) @ _MIXERS, kind="stable")
    rows = rows.take(by_hash, axis=0)
    is_new = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))[: len(rows)]
    distinct = rows[is_new]
    places = np.cumsum(is_new) - 1

    # Effects are numbered as they are found, shorter bytes first. So where a state has too many, long tokens lose.
    found_at = np.full(len(distinct), len(class_of))
    np.minimum.at(found_at, places, owners[acting[by_hash]])
    order = np.lexsort((found_at, distinct[:, STATE]))
    starts = np.searchsorted(distinct[order, STATE], np.arange(count))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - starts[distinct[order, STATE]]
    cells[acting[by_hash]] = np.where(ranks < MAX_ACTIONS, ranks, -1)[places]
    actions = distinct[order, :STATE]
    pops = actions[:, EXIT] >= 0
    actions[pops, TARGET] = class_of[actions[pops, TARGET]]
    return cells, actions, starts


def _bands(
    states: Int[np.ndarray, " n"], classes: Int[np.ndarray, " n"], cells: Int[np.ndarray, " n"], count: int
) -> tuple[Int32[np.ndarray, "S STATE_WIDTH"], Int32[np.ndarray, " m"]]:
    """Of each state's row of the table, only the part from its first allowed class to its last is kept."""
    first = np.full(count, classes.max() + 1)
    last = np.zeros(count, np.int64)
    np.minimum.at(first, states, classes)
    np.maximum.at(last, states, classes + 1)
    widths = np.maximum(last - first, 0)
    check_cells(int(widths.sum()))
    rows = np.zeros((count, columns.STATE_WIDTH), np.int32)
    rows[:, columns.CELLS] = np.cumsum(widths) - widths - first
    rows[:, columns.FIRST] = first
    rows[:, columns.LAST] = last
    packed = np.full(widths.sum(), -1, np.int32)
    packed[rows[:, columns.CELLS].take(states) + classes] = cells
    return rows, packed


def _single_bytes(machine: Machine, vocabulary: Vocabulary, classes: Int32[np.ndarray, " V"]) -> tuple[int, ...]:
    read = np.flatnonzero((machine.table >= 0).any(axis=0)[machine.kinds]).tolist()
    tokens = [vocabulary.first_token(bytes([byte])) for byte in read if byte != NO_TEXT[0]]
    return tuple({0, *classes[tokens].tolist()})


def _after(machine: Machine, text: bytes) -> Position:
    state = 0
    frames = [(0, 0)]
    for index, byte in enumerate(text):
        number = machine.table[state, machine.kinds[byte]]
        edge = Edge(*machine.edges[number].tolist()) if number >= 0 else None
        site, count = frames[-1]
        if edge is None or not edge.low <= count <= edge.high or len(frames) == MAX_NESTING:
            rest = text[index:].decode(errors="ignore")
            raise PrefixError(f"grammar_prefix does not fit the grammar, from {rest[:20]!r} on.")
        frames[-1] = site, count + edge.add
        state = edge.target
        if edge.site >= 0:
            frames.append((edge.site, edge.counter))
        elif edge.exit >= 0:
            state = int(machine.returns[frames.pop()[0] + edge.exit])
    return Position(state, tuple(frames))
