"""What a beam search can ask for, and what it gives back."""

import dataclasses
from typing import Literal

from specjax.engine.params.fields import is_integer, is_number, require

_WIDEST = 256  # on a GPU, the cost of choosing beams grows with the square of their number


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamSearchParams:
    """Names are vLLM's where it has the setting, and otherwise transformers'. The rules are transformers'."""

    beam_width: int
    max_tokens: int = 16
    n: int | None = None  # how many beams to return; None is all of them
    ignore_eos: bool = False
    length_penalty: float = 1.0  # a beam's score is its total divided by its length to this power
    early_stopping: bool | Literal["never"] = False
    num_beam_groups: int = 1
    diversity_penalty: float = 0.0

    def __post_init__(self) -> None:
        width, groups, stopping = self.beam_width, self.num_beam_groups, self.early_stopping
        self._require("beam_width", is_integer(width) and 1 <= width <= _WIDEST, f"an integer from 1 to {_WIDEST}")
        self._require("max_tokens", is_integer(self.max_tokens) and self.max_tokens >= 1, "an integer of at least 1")
        if self.n is not None:
            self._require("n", is_integer(self.n) and 1 <= self.n <= width, f"an integer from 1 to beam_width, {width}")
        self._require("ignore_eos", isinstance(self.ignore_eos, bool), "True or False")
        # Past this range, the score of a long beam overflows a float32.
        self._require("length_penalty", is_number(self.length_penalty, -5, 5), "a number from -5 to 5")
        self._require("early_stopping", isinstance(stopping, bool) or stopping == "never", "True, False or 'never'")
        divides = is_integer(groups) and groups >= 1 and width % groups == 0
        self._require("num_beam_groups", divides, f"a positive integer that divides beam_width, {width}")
        self._require("diversity_penalty", is_number(self.diversity_penalty, 0, 1000), "a number from 0 to 1000")
        if groups == 1:
            self._require("diversity_penalty", self.diversity_penalty == 0, "0 unless num_beam_groups is above 1")
        else:
            self._require("diversity_penalty", self.diversity_penalty > 0, "above 0 for the groups to differ")

    def _require(self, field: str, holds: bool, expected: str) -> None:
        require(field, getattr(self, field), holds, expected)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Beam:
    text: str | None  # None when the model has no tokenizer
    token_ids: list[int]  # the new tokens, with the EOS if one ended them
    score: float  # what beams are ranked by, with the length and diversity penalties
    cumulative_logprob: float  # the model's own, with neither
    finish_reason: Literal["stop", "length"]
