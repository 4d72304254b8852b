"""Rounds run one at a time from Python, to see what a drafter proposes and what survives."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from specjax.decode.drafting.drafter import Drafter
from specjax.decode.generation import begin
from specjax.decode.loop import prefill
from specjax.decode.round import RoundInfo, speculative_round
from specjax.decode.rows import Status
from specjax.decode.sampling.sampler import Sampling
from specjax.decode.state import Speculator, State
from specjax.model.target import Target

_PREFILL_WIDTH = 16

jit_prefill = jax.jit(lambda speculator, state: prefill(speculator, state, _PREFILL_WIDTH))
jit_round = jax.jit(speculative_round)
_begin = jax.jit(begin, static_argnames=("max_tokens", "backend"))


def pad_prompts(prompts: Sequence[Sequence[int]], width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Lists of ids as the two arrays that `generate` takes."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    padded = np.zeros((len(prompts), width or lengths.max()), np.int32)
    for row, prompt in zip(padded, prompts, strict=True):
        row[: len(prompt)] = prompt
    return padded, lengths


def step_rounds(
    model: Target,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    drafter: Drafter,
    sampling: Sampling | None = None,
) -> Iterator[RoundInfo]:
    """Yield each round's tree and accepted path, as NumPy arrays, until every row has ended."""
    speculator, state = _begin(model, *pad_prompts(prompts), max_tokens=max_tokens, drafter=drafter, sampling=sampling)
    for _, info in rounds_from(speculator, jit_prefill(speculator, state)):
        yield info


def rounds_from(speculator: Speculator, state: State) -> Iterator[tuple[State, RoundInfo]]:
    while np.any(np.asarray(state.rows.status) == Status.RUNNING):
        state, info = jit_round(speculator, state)
        yield state, jax.device_get(info)
