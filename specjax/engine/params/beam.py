"""What a beam search can ask for, and what it gives back."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from specjax.engine.params.fields import Integer, Number, Switch, check_fields, field_error, floats, integers

_WIDEST = 256  # on a GPU, the cost of choosing beams grows with the square of their number


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamSearchParams:
    """Names are vLLM's where it has the setting, and otherwise transformers'. The rules are transformers'."""

    beam_width: Annotated[Integer, integers(1, _WIDEST)]
    max_tokens: Annotated[Integer, Field(ge=1, description="an integer of at least 1")] = 16
    # How many beams to return. None is all of them.
    n: Annotated[Integer | None, Field(ge=1, description="an integer from 1 to beam_width, {beam_width}")] = None
    ignore_eos: Switch = False
    # A beam's score is its total divided by its length to this power. Past this range, that overflows a float32.
    length_penalty: Annotated[Number, floats(-5, 5)] = 1.0
    early_stopping: Annotated[StrictBool | Literal["never"], Field(description="True, False or 'never'")] = False
    num_beam_groups: Annotated[
        Integer, Field(ge=1, description="a positive integer that divides beam_width, {beam_width}")
    ] = 1
    diversity_penalty: Annotated[Number, floats(0, 1000)] = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        if self.n is not None and self.n > self.beam_width:
            raise field_error(self, "n")
        if self.beam_width % self.num_beam_groups:
            raise field_error(self, "num_beam_groups")
        if self.num_beam_groups == 1 and self.diversity_penalty > 0:
            raise field_error(self, "diversity_penalty", "0 unless num_beam_groups is above 1")
        if self.num_beam_groups > 1 and self.diversity_penalty == 0:
            raise field_error(self, "diversity_penalty", "above 0 for the groups to differ")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Beam:
    text: str | None  # None when the model has no tokenizer
    token_ids: list[int]  # the new tokens, with the EOS if one ended them
    score: float  # what beams are ranked by, with the length and diversity penalties
    cumulative_logprob: float  # the model's own, with neither
    finish_reason: Literal["stop", "length"]
