"""A beam search that keeps no cache."""

import jax
import numpy as np
import pytest

from tests.decode.reference import logits_of

CONTEXT = 192


def plain_search(model, prompt, params, stops=lambda ids: False, shape=lambda logprobs, ids: logprobs):
    """With a length penalty of 1 and early_stopping="never", which ends only where going on would change nothing."""
    width = params.beam_width
    running = [(0.0, [])]
    ended = []
    for length in range(1, params.max_tokens + 1):
        padded = np.zeros((width, CONTEXT), np.int32)
        for row, (_, ids) in zip(padded, running, strict=False):
            row[: len(prompt) + len(ids)] = prompt + ids
        logprobs = jax.nn.log_softmax(np.asarray(logits_of(model, padded))[:, len(prompt) + length - 2])
        totals = np.array(
            [total + shape(np.array(row), ids) for row, (total, ids) in zip(logprobs, running, strict=False)]
        )
        parents = running
        running = []
        for rank, index in enumerate(np.argsort(-totals, axis=None)):
            parent, token = divmod(int(index), totals.shape[1])
            total, ids = totals[parent, token], [*parents[parent][1], token]
            if len(running) == width or total == -np.inf:
                break
            if rank < width and (stops(ids) or length == params.max_tokens):
                ended.append((total / length, ids))
            if not stops(ids):
                running.append((total, ids))
        if not running:
            break
    return sorted(ended, reverse=True)[:width]


def assert_equal(beams, expected):
    assert [beam.token_ids for beam in beams] == [ids for _, ids in expected]
    assert [beam.score for beam in beams] == pytest.approx([score for score, _ in expected], rel=1e-4)
