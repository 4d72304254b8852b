"""A regex as the smallest deterministic automaton over bytes."""

import dataclasses
from collections import defaultdict

import numpy as np
import outlines_core
from jaxtyping import Int32

from specjax.grammar import patterns
from specjax.grammar.automaton import StateMask, Transitions, too_large

_LEAD_IN, _END_OF_TEXT = 256, 257


@dataclasses.dataclass(frozen=True)
class Dfa:
    """State 0 is the start, and every state has a way to an accepting one."""

    table: Int32[np.ndarray, "S 256"]  # the next state, or -1
    accepting: StateMask


def byte_dfa(pattern: str) -> Dfa:
    table, accepting = _determinise(patterns.rewrite(patterns.parse(pattern)))
    distinct, _ = distinct_columns(table)
    blocks = _equivalent_states(distinct, accepting)
    _, firsts = np.unique(blocks, return_index=True)
    return Dfa(np.append(blocks, np.int32(-1))[table[firsts]], accepting[firsts])


def distinct_columns(table: Transitions) -> tuple[Transitions, Int32[np.ndarray, " K"]]:
    """The table without its repeated columns, and where each column went."""
    seen: dict[bytes, int] = {}
    places = np.array([seen.setdefault(column.tobytes(), len(seen)) for column in table.T], np.int32)
    return table[:, np.unique(places, return_index=True)[1]], places


def _determinise(regex: str) -> tuple[Transitions, StateMask]:
    r"""Run outlines-core over single bytes, on the regex inside a frame that steers it past three faults.

    It stops at the first alternative that matches, so `a|ab` loses "ab": \z prevents that. It refuses \z where the
    text may be empty: a lead-in token prevents that. And it also builds the states for searching inside a text, which
    double with each character of a string's maxLength: the empty alternative ends that search at once.
    """
    tokens = {bytes([byte]): [byte] for byte in range(256)} | {b"go": [_LEAD_IN]}
    try:
        index = outlines_core.Index(rf"go(?:{regex})\z|", outlines_core.Vocabulary(_END_OF_TEXT, tokens))
    except ValueError:
        raise too_large("its regex is nested too deeply, or repeats too much") from None
    transitions = index.get_transitions()
    start = transitions[index.get_initial_state()][_LEAD_IN]
    table = np.full((len(transitions), _END_OF_TEXT + 1), -1, np.int32)
    states, numbers = [start], {start: 0}
    for number, state in enumerate(states):
        moves = transitions[state]
        for target in set(moves.values()).difference(numbers):
            numbers[target] = len(states)
            states.append(target)
        table[number, list(moves)] = [numbers[target] for target in moves.values()]
    table = table[: len(states)]
    return table[:, :256], table[:, _END_OF_TEXT] >= 0


def _equivalent_states(table: Transitions, accepting: StateMask) -> Int32[np.ndarray, " S"]:
    """A number for each state, equal where the same texts can follow, and 0 for the start. Hopcroft's algorithm."""
    # For each state, the states that lead to it, with a bit for each column by which they do.
    sources: list[dict[int, int]] = [defaultdict(int) for _ in table]
    rows, columns = np.nonzero(table >= 0)
    for source, column, target in zip(rows.tolist(), columns.tolist(), table[rows, columns].tolist(), strict=True):
        sources[target][source] |= 1 << column

    block_of = accepting.astype(int).tolist()
    blocks = [set(np.flatnonzero(~accepting).tolist()), set(np.flatnonzero(accepting).tolist())]
    pending = {0, 1}
    while pending:
        entering: dict[int, int] = defaultdict(int)
        for target in blocks[pending.pop()]:
            for source, bits in sources[target].items():
                entering[source] |= bits
        groups = defaultdict(set)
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

    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(block, len(numbers)) for block in block_of], np.int32)
