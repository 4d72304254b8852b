"""What both sampling and a beam search can ask for. docs/reference/controls.md describes each control."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, InstanceOf, StrictStr

from specjax.engine.params import limits
from specjax.engine.params.fields import (
    Integer,
    Items,
    Number,
    Switch,
    check_fields,
    field_error,
    floats,
    integers,
    length,
)
from specjax.errors import RequestError

GRAMMARS = ("json_schema", "regex", "choice", "grammar", "structural_tag")

_Text = Annotated[StrictStr, length(1)]
_Stop = Annotated[StrictStr, length(1, limits.MAX_STOP_CHARACTERS)]
Token = Annotated[Integer, Field(ge=0)]
_Tokens = Annotated[Items[Token], length(1, limits.MAX_SEQUENCE_TOKENS)]
_OptionalTag = Annotated[
    Annotated[StrictStr, length(1, limits.MAX_TAG_CHARACTERS)] | None,
    Field(description=f"a string of 1 to {limits.MAX_TAG_CHARACTERS} characters"),
]
_PREFIX = f"a string of up to {limits.MAX_PREFIX_CHARACTERS} characters"
_TOKEN_LISTS = f"lists of 1 to {limits.MAX_SEQUENCE_TOKENS} token ids"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ControlParams:
    lora: Annotated[_Text | None, Field(description="the name of an adapter")] = None
    # Of the jobs that wait, whose groups differ only in their last name, the lowest starts first.
    priority: Annotated[Integer, integers(-(2**63), 2**63 - 1)] = 0
    # Requests share cached prefixes only if they have the same.
    cache_salt: Annotated[_Text | None, Field(description="a string that is not empty")] = None

    logit_bias: Annotated[
        Mapping[Token, Annotated[Number, floats(-100, 100)]] | None,
        length(0, limits.MAX_LOGIT_BIASES),
        Field(description=f"a dict from up to {limits.MAX_LOGIT_BIASES} token ids to numbers from -100 to 100"),
    ] = None
    allowed_token_ids: Annotated[
        Items[Token] | None, length(1), Field(description="a list of one or more token ids")
    ] = None
    repetition_penalty: Annotated[Number, floats(0.001, 1000)] = 1.0
    presence_penalty: Annotated[Number, floats(-2, 2)] = 0.0
    frequency_penalty: Annotated[Number, floats(-2, 2)] = 0.0
    no_repeat_ngram_size: Annotated[Integer, integers(0, limits.MAX_NGRAM_SIZE)] = 0
    bad_words: Annotated[
        Items[_Text | _Tokens] | None,
        length(0, limits.MAX_BAD_WORDS),
        Field(description=f"a list of up to {limits.MAX_BAD_WORDS} strings or {_TOKEN_LISTS}"),
    ] = None
    processor_args: Annotated[  # for the functions that the `LLM` was built with
        Items[Number] | None,
        length(0, limits.MAX_PROCESSOR_ARGS),
        Field(description=f"a list of up to {limits.MAX_PROCESSOR_ARGS} numbers"),
    ] = None

    json_schema: Annotated[
        InstanceOf[Mapping[str, Any]] | StrictStr | None, Field(description="a dict or a JSON string")
    ] = None
    regex: Annotated[StrictStr | None, Field(description="a string")] = None
    choice: Annotated[Items[StrictStr] | None, length(1), Field(description="a list of one or more strings")] = None
    grammar: Annotated[StrictStr | None, Field(description="a string, in Lark's notation or GBNF")] = None
    structural_tag: Annotated[
        InstanceOf[Mapping[str, Any]] | StrictStr | None, Field(description="a dict or a JSON string")
    ] = None
    # The start of the grammar's text, where the prompt ends with it.
    grammar_prefix: Annotated[StrictStr, length(0, limits.MAX_PREFIX_CHARACTERS), Field(description=_PREFIX)] = ""

    # The tags around the model's thoughts. Grammars and stops apply to what follows them. With no `reasoning_start`,
    # the prompt has opened the thoughts, and with one there are thoughts only if the output begins with it.
    reasoning_start: _OptionalTag = None
    reasoning_end: _OptionalTag = None
    thinking_token_budget: Annotated[Integer | None, integers(0, 2**31 - 1)] = None

    # None runs to the end of the context.
    max_tokens: Annotated[Integer | None, Field(ge=1, description="an integer of at least 1")] = 16
    min_tokens: Annotated[Integer, integers(0, 2**31 - 1)] = 0
    ignore_eos: Switch = False
    stop: Annotated[
        _Stop | Annotated[Items[_Stop], length(0, limits.MAX_STOPS)] | None,
        Field(description=f"up to {limits.MAX_STOPS} strings of 1 to {limits.MAX_STOP_CHARACTERS} characters"),
    ] = None
    stop_token_ids: Annotated[
        Items[Token] | None, length(0, limits.MAX_STOPS), Field(description=f"a list of up to {limits.MAX_STOPS} ids")
    ] = None
    stop_token_sequences: Annotated[
        Items[_Tokens] | None,
        length(0, limits.MAX_STOPS),
        Field(description=f"a list of up to {limits.MAX_STOPS} {_TOKEN_LISTS}"),
    ] = None
    include_stop_str_in_output: Switch = False
    skip_special_tokens: Switch = True

    # How many of the likeliest tokens to report beside each chosen one.
    logprobs: Annotated[Integer | None, integers(0, limits.MAX_LOGPROBS)] = None

    def __post_init__(self) -> None:
        check_fields(self)
        self._check_together()

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def grammar_kind(self) -> str | None:
        return next((kind for kind in GRAMMARS if getattr(self, kind) is not None), None)

    def controls(self) -> dict[str, Any]:
        """The fields of this base, as keywords."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(ControlParams)}

    def _check_together(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise field_error(self, "min_tokens", f"at most max_tokens, {self.max_tokens}")
        grammars = [kind for kind in GRAMMARS if getattr(self, kind) is not None]
        if len(grammars) > 1:
            raise RequestError(f"A request can have one grammar, not both {grammars[0]} and {grammars[1]}")
        if grammars and self.ignore_eos:
            raise RequestError(f"ignore_eos cannot go with {grammars[0]}, which ends its text with an EOS")
        if self.grammar_prefix and (not grammars or self.reasoning_end):
            raise RequestError("grammar_prefix needs a grammar, and cannot go with reasoning_end")
        if self.reasoning_end is None and (self.reasoning_start or self.thinking_token_budget is not None):
            raise RequestError("reasoning_start and thinking_token_budget need reasoning_end")
