"""Examples in batches of few shapes, and the vocabulary that they call for."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.pytree import Struct
from specjax.train.data.examples import Example

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.04, 256
_COUNTED_AT_ONCE = 1024  # examples


class Batch(Struct):
    """Padded on the right with tokens that are not taught. Attention is causal, so no token sees them."""

    tokens: Int[Array | np.ndarray, "B T"]
    taught: Bool[Array | np.ndarray, "B T"]


def hold_out(examples: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """The examples to train on and those to measure with, both shuffled."""
    shuffled = [examples[index] for index in np.random.default_rng(seed).permutation(len(examples))]
    count = int(np.clip(_HELD_OUT_SHARE * len(examples), 1, _MOST_HELD_OUT))
    return shuffled[count:], shuffled[:count]


class Batches(Sequence[Batch]):
    """Examples of about one length go together. A batch is padded only when it is asked for."""

    def __init__(self, examples: Sequence[Example], rows: Mapping[int, int]) -> None:
        """`rows` has the size of a batch for each width that it may take."""
        # By steps of the least width, so that the others decide only the padding and not which examples meet.
        step = min(rows)
        self._ordered = sorted(examples, key=lambda example: -(-len(example.tokens) // step), reverse=True)
        self._rows = rows
        self._starts = [0]
        self.widths: list[int] = []
        while (start := self._starts[-1]) < len(examples):
            self.widths.append(min(width for width in rows if width >= len(self._ordered[start].tokens)))
            self._starts.append(start + rows[self.widths[-1]])

    def __len__(self) -> int:
        return len(self.widths)

    def __getitem__(self, index: int) -> Batch:  # type: ignore[override]
        width = self.widths[index]
        tokens = np.zeros((self._rows[width], width), np.int32)
        taught = np.zeros(tokens.shape, bool)
        for row, example in enumerate(self._ordered[self._starts[index] : self._starts[index + 1]]):
            tokens[row, : len(example.tokens)] = example.tokens
            taught[row, : len(example.tokens)] = example.taught
        return Batch(tokens, taught)


def commonest_tokens(examples: Sequence[Example], size: int, vocab_size: int) -> Int[np.ndarray, " D"]:
    """In rising order. Ties go to the lower id, which in a BPE table is the commoner token."""
    counts = np.zeros(vocab_size, np.int64)
    for group in itertools.batched(examples, _COUNTED_AT_ONCE):
        counts += np.bincount(np.concatenate([e.tokens[e.taught] for e in group]), minlength=vocab_size)
    return np.sort(np.argsort(-counts, kind="stable")[:size]).astype(np.int32)
