"""From an automaton over bytes to one over tokens."""

import numpy as np
from jaxtyping import Int32

from specjax.errors import RequestError
from specjax.grammar.automaton import MAX_CELLS, Automaton, StateMask, Transitions, too_large
from specjax.grammar.dfa import Dfa, distinct_columns
from specjax.grammar.vocabulary import Vocabulary

# The beginnings of tokens have effects too, which are kept while the walk lasts.
_MAX_WALK_CELLS = 4 * MAX_CELLS
_LOOKAHEAD = 32
_WHITESPACE = list(b" \t\n")
_SPACE_FOLLOWS = list(b":,")


def lift(dfa: Dfa, vocabulary: Vocabulary) -> Automaton:
    classes, table = _token_effects(dfa, vocabulary)
    end, eos_class = table.shape
    classes[vocabulary.eos_ids] = eos_class
    table = np.pad(table, (0, 1), constant_values=-1)
    table[np.append(dfa.accepting, True), eos_class] = end

    # Some states lie only inside tokens, and a vocabulary that lacks a byte leaves others with no way out.
    keep = _useful_states(table, np.arange(end + 1) == end)
    if not keep[0]:
        raise RequestError("The model's tokens cannot spell any text that fits the grammar.")
    table, places = distinct_columns(_restrict(table, keep))
    classes = places[classes]
    states, width = table.shape
    if states * (width + 1) > MAX_CELLS:
        raise too_large(f"{states:,} states by {width:,} classes of tokens make more than {MAX_CELLS:,} cells")

    forced = np.append(_forced_tokens(dfa, vocabulary), np.int32(-1))[keep]
    forced[table[np.arange(states), classes[forced]] < 0] = -1
    allowed = table >= 0
    forced[allowed[:, places[eos_class]] & (allowed.sum(axis=1) == 1)] = vocabulary.eos_ids[0]
    return Automaton(classes, np.ascontiguousarray(table), forced)


def _token_effects(dfa: Dfa, vocabulary: Vocabulary) -> tuple[Int32[np.ndarray, " V"], Int32[np.ndarray, "S C"]]:
    """Each token's class, and where each class leads from each state.

    The *effect* of some bytes is the state that they lead to from every state. A vocabulary has few distinct effects,
    so all tokens advance a byte at a time as the numbers of theirs, and each effect meets each kind of byte once.
    """
    states = len(dfa.table)
    distinct, kind_of = distinct_columns(dfa.table)
    # With a last entry of -1, a state of -1 stays so.
    moves = np.pad(distinct.T, ((0, 0), (0, 1)), constant_values=-1).copy()
    effects = [np.full(states, -1, np.int32).tobytes(), np.arange(states, dtype=np.int32).tobytes()]
    numbers = {effect: number for number, effect in enumerate(effects)}
    known: dict[int, int] = {}

    def advance(pair: int) -> int:
        if pair not in known:
            number, kind = divmod(pair, len(moves))
            effect = moves[kind].take(np.frombuffer(effects[number], np.int32)).tobytes()
            known[pair] = numbers.setdefault(effect, len(effects))
            if known[pair] == len(effects):
                effects.append(effect)
            if len(effects) * states > _MAX_WALK_CELLS:
                raise too_large(f"its {states:,} states would take more than {MAX_CELLS:,} cells")
        return known[pair]

    current = (vocabulary.lengths > 0).astype(np.int64)
    tokens, depth = np.flatnonzero(current), 0
    while tokens.size:
        kinds = kind_of[vocabulary.bytes[vocabulary.starts[tokens] + depth]]
        pairs, places = np.unique(current[tokens] * len(moves) + kinds, return_inverse=True)
        current[tokens] = np.array([advance(pair) for pair in pairs.tolist()])[places]
        depth += 1
        tokens = tokens[(current[tokens] > 0) & (vocabulary.lengths[tokens] > depth)]

    used, classes = np.unique(current, return_inverse=True)
    return classes.astype(np.int32), np.stack([np.frombuffer(effects[number], np.int32) for number in used]).T


def _useful_states(table: Transitions, accepting: StateMask) -> StateMask:
    """The states that lie on a way from the start to an accepting state."""
    forward = [np.unique(row[row >= 0]).tolist() for row in table]
    backward: list[list[int]] = [[] for _ in forward]
    for state, targets in enumerate(forward):
        for target in targets:
            backward[target].append(state)
    return _reached(forward, [0]) & _reached(backward, np.flatnonzero(accepting).tolist())


def _restrict(table: Transitions, keep: StateMask) -> Transitions:
    """The table of the kept states, numbered afresh."""
    numbers = np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1).astype(np.int32)
    return numbers[table[keep]]


def _reached(edges: list[list[int]], starts: list[int]) -> StateMask:
    seen, pending = set(starts), list(starts)
    while pending:
        new = set(edges[pending.pop()]) - seen
        seen |= new
        pending += new
    return np.isin(np.arange(len(edges)), list(seen))


def _forced_tokens(dfa: Dfa, vocabulary: Vocabulary) -> Int32[np.ndarray, " S"]:
    expected = _expected_bytes(dfa)
    following = dfa.table[np.arange(len(expected)), expected].tolist()
    tokens = np.full(len(expected), -1, np.int32)
    for start in range(len(expected)):
        text, state = bytearray(), start
        while expected[state] >= 0 and len(text) < _LOOKAHEAD:
            text.append(expected[state])
            state = following[state]
        if text:
            tokens[start] = vocabulary.first_token(bytes(text))
    return tokens


def _expected_bytes(dfa: Dfa) -> list[int]:
    """Each state's only next byte, or -1.

    Where whitespace is the only other choice, the guess is JSON on one line: a space after a colon or a comma, and
    none elsewhere. There is no guess at how far an indent goes.
    """
    allowed = dfa.table >= 0
    visible = allowed.copy()
    visible[:, _WHITESPACE] = False
    states = np.arange(len(allowed))
    guessed = (visible.sum(axis=1) == 1) & ~np.isin(states, dfa.table[:, _WHITESPACE])
    spaced = allowed[:, ord(" ")] & np.isin(states, dfa.table[:, _SPACE_FOLLOWS])
    cases = [dfa.accepting, allowed.sum(axis=1) == 1, guessed & spaced, guessed]
    return np.select(cases, [-1, allowed.argmax(axis=1), ord(" "), visible.argmax(axis=1)], -1).tolist()
