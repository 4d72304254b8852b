"""Against a search through every output of small random automata."""

import itertools

import numpy as np
import pytest

from specjax.errors import RequestError
from specjax.grammar import Automaton, narrow

EOS, STATES = 3, 5


def random_automaton(random):
    """Each token is its own class. The last state is the end."""
    table = np.where(random.random((STATES, 4)) < 0.45, random.integers(STATES - 1, size=(STATES, 4)), -1)
    table[:, EOS] = np.where(random.random(STATES) < 0.5, STATES - 1, -1)
    table[-1] = [-1, -1, -1, STATES - 1]
    return Automaton.of_table(
        np.arange(4, dtype=np.int32), table.astype(np.int32), random.integers(-1, 4, STATES, np.int32)
    )


def outputs(automaton, usable, early, min_tokens, length):
    """Every output of this length, with EOS repeated after its end, and whether any got stuck."""
    found, stuck = [()], False
    for step in range(length):
        allowed = np.flatnonzero(early if step < min_tokens else usable).tolist()
        longer = [[(*each, t) for t in allowed if automaton.after((*each, t))] for each in found]
        found, stuck = list(itertools.chain(*longer)), stuck or not all(longer)
    return set(found), stuck


def test_no_output_gets_stuck_and_none_that_can_go_on_is_lost():
    random, kinds = np.random.default_rng(0), []
    for _ in range(1000):
        automaton, usable = random_automaton(random), random.random(4) < 0.8
        early = usable & (random.random(4) < 0.9) & (np.arange(4) != EOS)
        min_tokens, room = int(random.integers(4)), int(random.integers(1, 9))
        result = narrow.narrowed(automaton, tuple(usable), tuple(early), min_tokens, room)
        before, was_stuck = outputs(automaton, usable, early, min_tokens, room)
        if result is None:
            assert not before
        else:
            after, stuck = outputs(result, usable, early, min_tokens, room)
            assert not stuck and {each for each in before if EOS in each} <= after <= before
        kinds.append((result is None, was_stuck))
    assert min(kinds.count(kind) for kind in [(True, True), (False, True), (False, False)]) > 40


def test_counting_too_far_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(narrow, "MAX_CELLS", 200)
    table = np.int32([[0, 1, -1], [-1, -1, 2], [-1, -1, 2]])
    automaton = Automaton.of_table(np.arange(3, dtype=np.int32), table, np.full(3, -1, np.int32))
    assert narrow.narrowed(automaton, (True,) * 3, (True, True, False), 5, 99)
    with pytest.raises(RequestError, match="min_tokens"):
        narrow.narrowed(automaton, (True,) * 3, (True, True, False), 50, 99)
