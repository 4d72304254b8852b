"""What a beam search can ask for, and what it gives back."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from specjax.engine.params import limits
from specjax.engine.params.controls import ControlParams
from specjax.engine.params.fields import Integer, Number, field_error, floats, integers
from specjax.engine.requests.results import FinishReason, TokenLogprob


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamSearchParams(ControlParams):
    """Names are vLLM's where it has the setting, and otherwise transformers'. The rules are transformers'."""

    beam_width: Annotated[Integer, integers(1, limits.MAX_BEAM_WIDTH)]
    # How many beams to return. None is all of them.
    n: Annotated[Integer | None, Field(ge=1, description="an integer from 1 to beam_width, {beam_width}")] = None
    # A beam's score is its total divided by its length to this power. Past this range, that overflows a float32.
    length_penalty: Annotated[Number, floats(-5, 5)] = 1.0
    early_stopping: Annotated[StrictBool | Literal["never"], Field(description="True, False or 'never'")] = False
    num_beam_groups: Annotated[
        Integer, Field(ge=1, description="a positive integer that divides beam_width, {beam_width}")
    ] = 1
    diversity_penalty: Annotated[Number, floats(0, 1000)] = 0.0

    def _check_together(self) -> None:
        super()._check_together()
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
    token_ids: list[int]  # the new tokens, with those that ended them
    score: float  # what beams are ranked by, with the controls and the length and diversity penalties
    cumulative_logprob: float  # the model's own, with none of those
    finish_reason: FinishReason | None  # None in a stream, while it is running
    stop_reason: str | int | list[int] | None = None  # the request's own stop that ended it
    logprobs: list[TokenLogprob] = dataclasses.field(default_factory=list)  # the model's own, one for each token
