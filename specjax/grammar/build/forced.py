"""The token that a model will most likely write, in each state where the coming text is determined."""

import numpy as np
from jaxtyping import Int32

from specjax.grammar.build.machine import Edge, Machine
from specjax.grammar.build.vocabulary import Vocabulary

_LOOKAHEAD = 16
_WHITESPACE = list(b" \t\n")
_SPACE_FOLLOWS = list(b":,")


def forced_tokens(machine: Machine, vocabulary: Vocabulary) -> Int32[np.ndarray, " S"]:
    """It is -1 where there is none."""
    edges = Edge(*np.pad(machine.edges, [(0, 1), (0, 0)], constant_values=-1).T)
    expected = _expected_bytes(machine, edges)
    states = np.arange(len(expected))
    following = edges.target[machine.table[states, machine.kinds[expected]]]  # type: ignore[index]
    expected = np.append(expected, -1)
    following = np.append(np.where(expected[:-1] >= 0, following, -1), -1)

    texts = np.empty((len(states), _LOOKAHEAD), np.int64)
    for place in range(_LOOKAHEAD):
        texts[:, place] = expected[states]
        states = following[states]
    stored = texts.astype(np.uint8).tobytes()
    lengths = (texts >= 0).sum(axis=1).tolist()
    starts = range(0, len(stored), _LOOKAHEAD)
    tokens = np.array(
        [vocabulary.first_token(stored[start : start + length]) for start, length in zip(starts, lengths, strict=True)],
        np.int32,
    )
    tokens[machine.accepting & (machine.table < 0).all(axis=1)] = vocabulary.eos_ids[0]
    return tokens


def _expected_bytes(machine: Machine, edges: Edge) -> np.ndarray:
    """Each state's only next byte, or -1.

    Where whitespace is the only other choice, the guess is JSON on one line: a space after a colon or a comma, and
    none elsewhere. There is no guess at how far an indent goes.
    """
    allowed = machine.table >= 0
    values = np.arange(256)
    is_visible = ~np.isin(values, _WHITESPACE)

    def sole(chosen: np.ndarray) -> np.ndarray:
        counts = allowed @ np.bincount(machine.kinds, chosen).astype(np.float32)
        sums = allowed @ np.bincount(machine.kinds, chosen * values).astype(np.float32)
        return np.where(counts == 1, sums, -1).astype(np.int64)

    def entered_by(bytes_: list[int]) -> np.ndarray:
        entered = np.zeros(len(allowed) + 1, bool)
        entered[edges.target[machine.table[:, machine.kinds[bytes_]]]] = True  # type: ignore[index]
        return entered[:-1]

    only = sole(np.ones(256, bool))
    visible = sole(is_visible)
    spaced = allowed[:, machine.kinds[ord(" ")]] & entered_by(_SPACE_FOLLOWS)
    guessed = (visible >= 0) & ~entered_by(_WHITESPACE)
    return np.select([machine.accepting, only >= 0, guessed & spaced, guessed], [-1, only, ord(" "), visible], -1)
