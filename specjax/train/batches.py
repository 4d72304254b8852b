"""Examples in batches of few shapes, and the vocabulary that they call for."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.pytree import Struct
from specjax.train.data import Example

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.04, 256
_WIDTHS = 4  # each compiles a program


class Batch(Struct):
    """Padded on the right with tokens that are not taught. Attention is causal, so no token sees them."""

    tokens: Int[Array | np.ndarray, "B T"]
    taught: Bool[Array | np.ndarray, "B T"]


def hold_out(examples: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """The examples to train on and those to measure with, both shuffled."""
    shuffled = [examples[index] for index in np.random.default_rng(seed).permutation(len(examples))]
    count = int(np.clip(_HELD_OUT_SHARE * len(examples), 1, _MOST_HELD_OUT))
    return shuffled[count:], shuffled[:count]


def make_batches(examples: Sequence[Example], rows: int, max_length: int) -> list[Batch]:
    """Examples of about one length go together, so that little of a batch is padding."""
    step = -(-max_length // _WIDTHS)

    def width_of(example: Example) -> int:
        return min(-(-len(example.tokens) // step) * step, max_length)

    ordered, batches = sorted(examples, key=width_of, reverse=True), []
    for start in range(0, len(ordered), rows):
        shape = (rows, width_of(ordered[start]))
        tokens, taught = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for row, example in enumerate(ordered[start : start + rows]):
            tokens[row, : len(example.tokens)], taught[row, : len(example.tokens)] = example.tokens, example.taught
        batches.append(Batch(tokens, taught))
    return batches


def commonest_tokens(examples: Sequence[Example], size: int, vocab_size: int) -> Int[np.ndarray, " D"]:
    """In rising order. Ties go to the lower id, which in a BPE table is the commoner token."""
    counts = np.bincount(np.concatenate([e.tokens[e.taught] for e in examples]), minlength=vocab_size)
    return np.sort(np.argsort(-counts, kind="stable")[:size]).astype(np.int32)
