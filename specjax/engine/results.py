"""What a request gives back."""

import dataclasses
from typing import Literal

type FinishReason = Literal["stop", "length", "cancelled"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    rounds: int = 0  # passes of the target, not counting the prompt's
    drafted: int = 0  # tokens proposed
    accepted: int = 0  # proposed tokens that are in the output
    tokens_per_round: float = 0.0
    acceptance_by_depth: tuple[float, ...] = ()  # of the rounds with a draft at depth 1, 2...: the share that kept one
    run_lengths: tuple[int, ...] = ()  # the number of rounds that gave 1, 2... tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    text: str | None  # None when the model has no tokenizer
    token_ids: list[int]  # the new tokens, with the EOS if one ended them
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: None = None  # no request can ask for them yet
    stats: Stats
    seed: int  # give it again for the same text
    backend: str  # "mosaic" or "xla": the kernels that ran
    fidelity: str  # to plain decoding: "same text", "same distribution", "changed distribution" or "simulated"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of a stream. Joined, the pieces are the result's text and ids."""

    text: str | None
    token_ids: list[int]
    result: Result | None  # set on the last piece
