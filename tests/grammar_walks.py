"""Texts that an automaton accepts, and whether it accepts a text."""

import numpy as np

from specjax.grammar import Job, format_text
from specjax.grammar.automaton import ACTIONS, CELLS, EXIT, FIRST, LAST, PUSHES, TARGET
from specjax.grammar.build.vocabulary import Vocabulary
from specjax.grammar.limits import MAX_ACTIONS
from specjax.grammar.pipeline import compile_job
from specjax.text.detokenizer import Detokenizer
from tests.tiny_tokenizers import EOS

_LONGEST = 20_000


def compile_with(tokenizer, size, eos_ids=(EOS,)):
    """A function from the name of a kind of grammar and its value to an automaton, with no child process."""
    vocabulary = Vocabulary(tokenizer, size, eos_ids)
    return lambda kind, value, **options: compile_job(Job(format_text(kind, value), **options), vocabulary)


def accepts(automaton, tokenizer, text):
    return automaton.after([*tokenizer.encode(text, add_special_tokens=False).ids, EOS]) is not None


def walks(automaton, tokenizer, count, eos=EOS):
    """Seeded random texts. Each step draws a next state and then a token, so that rare branches are taken too."""
    rng = np.random.default_rng(0)
    distance = _distances(automaton)
    order = np.argsort(automaton.classes, kind="stable")
    starts = np.searchsorted(automaton.classes[order], np.arange(automaton.states[:, LAST].max() + 1))
    prompt = tokenizer.encode("a").ids
    for _ in range(count):
        position, ids, patience = automaton.start, [], rng.integers(150)
        while ids[-1:] != [eos]:
            assert len(ids) < _LONGEST, "a walk finds no way to the end"
            column, position = _step(automaton, position, starts, rng, distance if len(ids) >= patience else None)
            token = int(order[rng.integers(starts[column], starts[column + 1])])
            ids.append(eos if column == automaton.classes[eos] else token)
        detokenizer = Detokenizer(tokenizer, prompt)
        yield detokenizer.push(ids[:-1]) + detokenizer.flush()


def _row(automaton, state):
    row = automaton.states[state]
    columns = np.arange(row[FIRST], max(row[LAST], row[FIRST]))
    cells = automaton.cells[row[CELLS] + columns]
    return columns[cells >= 0], cells[cells >= 0]


def _step(automaton, position, starts, rng, distance):
    columns, cells = _row(automaton, position.state)
    chosen = rng.permutation(np.flatnonzero(starts[columns] < starts[columns + 1]))
    options = []
    for column in rng.permutation(columns[chosen[np.unique(cells[chosen], return_index=True)[1]]]).tolist():
        if after := automaton.step(position, column):
            if distance is None:
                return column, after
            options.append((_to_go(automaton, distance, after), column, after))
    assert options, "a position allows no token"
    # Mostly the shortest way. A counter may bar that one, and then some other has to be tried.
    return min(options, key=lambda option: option[0])[1:] if rng.random() < 0.9 else options[0][1:]


def _to_go(automaton, distance, position):
    return distance[position.state] + sum(distance[automaton.returns[site]] + 1 for site, _ in position.frames[1:])


def _distances(automaton):
    """From each state, about how many tokens it takes to the end, or to leave its frame."""
    count = len(automaton.states)
    sources, needs = [], []
    for state in range(count):
        cells = np.unique(_row(automaton, state)[1])
        actions = automaton.actions[automaton.states[state, ACTIONS] + cells[cells < MAX_ACTIONS]]
        plain = cells[cells >= MAX_ACTIONS] - MAX_ACTIONS
        sources += [state] * (len(plain) + len(actions))
        needs += [[target, count, count, count] for target in plain.tolist()]
        for action in actions.tolist():
            returns = [automaton.returns[site] for site in action[PUSHES + 1 :][: action[PUSHES]]]
            needs.append([count if action[EXIT] >= 0 else action[TARGET], *returns, count, count, count][:4])
    needs, distance = np.array(needs), np.full(count + 1, np.inf)
    distance[count - 1 :] = 0
    while True:
        before = distance.copy()
        np.minimum.at(distance, sources, distance[needs].sum(axis=1) + 1)
        if np.array_equal(before, distance):
            return distance
