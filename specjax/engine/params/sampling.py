"""What a request can ask for. docs/reference/controls.md describes each control."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictStr

from specjax.engine.params import limits
from specjax.engine.params.controls import ControlParams, Token
from specjax.engine.params.fields import (
    Integer,
    Items,
    Number,
    Switch,
    field_error,
    floats,
    integers,
    is_integer,
    length,
)
from specjax.errors import RequestError

_Share = Annotated[Number, Field(ge=1e-30, le=1, description="a number above 0 and at most 1")]
_OptionalShare = Annotated[Number | None, Field(ge=1e-30, le=1, description="a number above 0 and at most 1")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams(ControlParams):
    """Names and defaults are vLLM's. A seed gives the same text with any drafter or none, and in any batch."""

    # `--params` and the server take their fields from here.
    n: Annotated[Integer, integers(1, limits.MAX_SAMPLES)] = 1
    # None draws a fresh one, which the result reports.
    seed: Annotated[Integer | None, Field(ge=0, lt=2**64, description="an integer from 0 to 2**64 - 1")] = None
    speculate: Switch = True
    # The most drafts that a round verifies, and a static tree, as paths of ranks. Both lie within the drafter's tree.
    num_speculative_tokens: Annotated[Integer | None, integers(0, limits.MAX_DRAFTS)] = None
    tree_choices: Annotated[
        Items[Annotated[Items[Token], length(1, limits.MAX_DRAFTS)]] | None,
        length(1, limits.MAX_DRAFTS),
        Field(description=f"a list of 1 to {limits.MAX_DRAFTS} lists of ranks, such as [[0], [1], [0, 0]]"),
    ] = None
    # In place of the settings of the engine's rule, if that is "threshold" or "typical".
    accept_threshold_single: _OptionalShare = None
    accept_threshold_accumulated: _OptionalShare = None
    posterior_threshold: _OptionalShare = None
    posterior_alpha: _OptionalShare = None
    # The text that the output is expected to be near, to draft from.
    prediction: Annotated[StrictStr | Items[Token] | None, Field(description="a string or a list of token ids")] = None

    temperature: Annotated[Number, Field(ge=0, description="a number of at least 0")] = 1.0  # 0 is greedy
    top_k: Annotated[Integer, Field(ge=-1, description="a positive integer, or 0 for no limit")] = 0  # -1 is as 0
    top_p: Annotated[Number, floats(0, 1)] = 1.0  # 0 keeps the best token alone
    top_p_decay: _Share = 1.0
    top_p_min: _Share = 1e-6
    top_p_reset_token_id: Annotated[Token | None, Field(description="a token id")] = None
    min_p: Annotated[Number, floats(0, 1)] = 0.0

    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"], Field(description="'raw_logprobs' or 'processed_logprobs'")
    ] = "raw_logprobs"
    prompt_logprobs: Annotated[Integer | None, integers(0, limits.MAX_LOGPROBS)] = None
    return_prompt_logits: Switch = False
    return_generation_logits: Switch = False

    def __new__(cls, **given: Any) -> Self:
        params = super().__new__(cls)
        object.__setattr__(params, "_given", frozenset(given))
        return params

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """These values for the fields that the caller left out."""
        given = {name: getattr(self, name) for name in vars(self)["_given"]}
        merged = {**defaults, **given}
        most: Any = merged.get("max_tokens", self.max_tokens)
        if "min_tokens" in defaults and "min_tokens" not in given and is_integer(most):
            least = defaults["min_tokens"]
            merged["min_tokens"] = min(least, most) if is_integer(least) else least
        return type(self)(**merged)

    def _check_together(self) -> None:
        super()._check_together()
        if self.top_p_decay < 1:
            if self.top_p_min > self.top_p:
                raise field_error(self, "top_p_min", f"at most top_p, {self.top_p}")
        elif self.top_p_reset_token_id is not None or self.top_p_min != SamplingParams.top_p_min:
            raise RequestError("top_p_min and top_p_reset_token_id need a top_p_decay below 1")
        if not self.speculate and (self.num_speculative_tokens or self.tree_choices):
            raise RequestError("num_speculative_tokens and tree_choices cannot go with speculate=False")
