"""Lookups in plain Python, and a way to ask a drafter that reads only tokens for its tree."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from specjax.decode import Context, Memory, Sampling
from specjax.decode.round import RoundInfo
from specjax.decode.rows import Rows

WIDTH = 40

texts = st.lists(st.integers(0, 2), min_size=1, max_size=WIDTH)
seeded = settings(derandomize=True, deadline=None, max_examples=150)


@jax.jit
def propose(drafter, tokens, lengths):
    rows = Rows.create(tokens, lengths, lengths + 1, tokens[:, :0], Sampling.create(len(tokens)), lengths)
    context = Context(None, None, rows, jnp.ones(len(tokens), bool), "xla")
    return drafter.propose(context, Memory(drafter.create_memory(None, len(tokens))))[0]


def drafts(drafter, text, width=WIDTH):
    """The path to each live node, in order. The buffer goes on past the text, with tokens that would match."""
    tree = propose(drafter, np.resize(np.int32(text), (1, width)), np.int32([len(text)]))
    return RoundInfo(jax.device_get(tree), None).drafts(0)


def matches(text, shortest, longest):
    """(length, place) for each earlier place that the text's last tokens also precede, best first."""
    found = []
    for place in range(len(text)):
        length = max(n for n in range(min(place, longest) + 1) if text[place - n : place] == text[len(text) - n :])
        found += [(length, place)] * (length >= shortest)
    return sorted(found, reverse=True)


def prefixes(text, place, depth):
    """The paths that copy the text from `place` on, and go on to copy their own tokens."""
    longer = list(text)
    for step in range(depth):
        longer.append(longer[place + step])
    return [tuple(longer[len(text) : len(text) + count]) for count in range(1, depth + 1)]
