"""What a request gives back."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np

type FinishReason = Literal["stop", "length", "cancelled"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    rounds: int = 0  # passes of the target, not counting the prompt's
    drafted: int = 0  # tokens proposed
    accepted: int = 0  # proposed tokens that are in the output
    tokens_per_round: float = 0.0
    acceptance_by_depth: tuple[float, ...] = ()  # of the rounds with a draft at depth 1, 2...: the share that kept one
    run_lengths: tuple[int, ...] = ()  # the number of rounds that gave 1, 2... tokens


@dataclasses.dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens' ids and logprobs, best first, less those that are ruled out


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    text: str | None  # None when the model has no tokenizer
    token_ids: list[int]  # the new tokens, with those that ended them
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | list[int] | None  # the stop string, id or sequence of the request's own that ended it
    index: int  # among the request's `n` samples
    logprobs: list[TokenLogprob] | None  # one for each of `token_ids`
    cumulative_logprob: float | None
    prompt_logprobs: list[TokenLogprob | None] | None  # the first token has none
    prompt_logits: np.ndarray | None  # row i follows prompt token i
    generation_logits: np.ndarray | None  # row i is what token i was chosen from, before any control
    cached_tokens: int  # of the prompt, which were not run again
    stats: Stats
    seed: int  # give it again for the same text
    backend: str  # "mosaic", "mosaic-sm80", "native" or "xla": the kernels that ran
    fidelity: str  # to plain decoding: "same text", "same distribution", "changed distribution" or "simulated"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of one sample. Joined, its pieces are its result's text, ids and logprobs."""

    index: int
    text: str | None
    token_ids: list[int]
    drafted: list[bool]  # for each token, whether the drafter proposed it
    logprobs: list[TokenLogprob] | None
    result: Result | None  # set on the last piece


@dataclasses.dataclass(kw_only=True)
class Metrics:
    """The engine at this moment, then its totals since it was built."""

    running: int = 0
    waiting: int = 0
    pages: int = 0
    pages_in_use: int = 0  # by the running requests
    pages_cached: int = 0  # in the prefix cache, in use or not
    failure: str | None = None  # why the engine last failed, until a request has finished since

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    preemptions: int = 0
