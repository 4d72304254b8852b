"""Texts that an automaton accepts, and whether it accepts a text."""

import numpy as np

from specjax.text.detokenizer import Detokenizer
from tests.tiny_tokenizers import EOS


def accepts(automaton, tokenizer, text):
    return automaton.state_after([*tokenizer.encode(text, add_special_tokens=False).ids, EOS]) >= 0


def walks(automaton, tokenizer, count):
    """Seeded random texts. Each step draws a next state and then a token, so that rare branches are taken too."""
    rng = np.random.default_rng(0)
    distance = _distance_to_end(automaton)
    prompt = tokenizer.encode("a").ids
    for _ in range(count):
        state, ids, patience = 0, [], rng.integers(150)
        while distance[state]:
            following = automaton.table[state, automaton.classes]
            options = np.unique(following[following >= 0])
            state = rng.choice(options if len(ids) < patience else options[distance[options] < distance[state]])
            ids.append(rng.choice(np.flatnonzero(following == state)))
        detokenizer = Detokenizer(tokenizer, prompt)
        yield detokenizer.push(ids[:-1]) + detokenizer.flush()


def _distance_to_end(automaton):
    table = automaton.table
    distance = np.full(len(table), -1)
    front = np.arange(len(table)) == table[:, automaton.classes[EOS]].max()
    while front.any():
        distance[front] = distance.max() + 1
        front = np.append(front, False)[table].any(axis=1) & (distance < 0)
    assert (distance >= 0).all(), "a state has no way to the end"
    return distance
