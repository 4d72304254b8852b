"""What a request can ask for. docs/controls.md describes each control."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from specjax.engine.params import limits
from specjax.engine.params.fields import is_integer, is_list, is_number, is_token, require
from specjax.errors import RequestError

type _Rule = tuple[Callable[[Any], bool], str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names and defaults are vLLM's. A seed gives the same text with any drafter or none, and in any batch."""

    n: int = 1
    seed: int | None = None  # None draws a fresh one, which the result reports
    speculate: bool = True
    lora: str | None = None  # the name under which an adapter was loaded
    cache_salt: str | None = None  # requests share cached prefixes only if they have the same

    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    bad_words: Sequence[str | Sequence[int]] | None = None
    processor_args: Sequence[float] | None = None  # for the functions that the `LLM` was built with

    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 or -1 keeps every token
    top_p: float = 1.0  # 0 keeps the best token alone
    top_p_decay: float = 1.0
    top_p_min: float = 1e-6
    top_p_reset_token_id: int | None = None
    min_p: float = 0.0

    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    stop_token_sequences: Sequence[Sequence[int]] | None = None
    include_stop_str_in_output: bool = False

    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    prompt_logprobs: int | None = None
    return_prompt_logits: bool = False
    return_generation_logits: bool = False

    def __new__(cls, **given: Any) -> Self:
        params = super().__new__(cls)
        object.__setattr__(params, "_given", frozenset(given))
        return params

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, (holds, expected) = getattr(self, field.name), _RULES[field.name]
            optional = field.default is None or field.name == "max_tokens"
            require(field.name, value, (value is None and optional) or holds(value), expected)
        self._check_together()

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """These values for the fields that the caller left out."""
        given = {name: getattr(self, name) for name in vars(self)["_given"]}
        merged = {**defaults, **given}
        most = merged.get("max_tokens", self.max_tokens)
        if "min_tokens" in defaults and "min_tokens" not in given and is_integer(most):
            least = defaults["min_tokens"]
            merged["min_tokens"] = min(least, most) if is_integer(least) else least
        return type(self)(**merged)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def grammar_kind(self) -> str | None:
        return next((kind for kind in _GRAMMARS if getattr(self, kind) is not None), None)

    def _check_together(self) -> None:
        most = self.max_tokens
        require("min_tokens", self.min_tokens, most is None or self.min_tokens <= most, f"at most max_tokens, {most}")
        if self.top_p_decay < 1:
            require("top_p_min", self.top_p_min, self.top_p_min <= self.top_p, f"at most top_p, {self.top_p}")
        elif self.top_p_reset_token_id is not None or self.top_p_min != SamplingParams.top_p_min:
            raise RequestError("top_p_min and top_p_reset_token_id need a top_p_decay below 1")
        if len(grammars := [kind for kind in _GRAMMARS if getattr(self, kind) is not None]) > 1:
            raise RequestError(f"A request can have one grammar, not both {grammars[0]} and {grammars[1]}")
        if grammars and self.ignore_eos:
            raise RequestError(f"ignore_eos cannot go with {grammars[0]}, which ends its text with an EOS")


def _number(low: float, high: float) -> _Rule:
    return lambda x: is_number(x, low, high), f"a number from {low:g} to {high:g}"


def _integer(low: int, high: int) -> _Rule:
    return lambda x: is_integer(x, low, high), f"an integer from {low} to {high}"


def _is_text(value: object, most: float = float("inf")) -> bool:
    return isinstance(value, str) and 0 < len(value) <= most


def _is_stop(value: object) -> bool:
    return _is_text(value, limits.MAX_STOP_CHARACTERS)


def _is_sequence(value: object) -> bool:
    return is_list(value, is_token, 1, limits.MAX_SEQUENCE_TOKENS)


def _is_bias(value: object) -> bool:
    fits = isinstance(value, Mapping) and len(value) <= limits.MAX_LOGIT_BIASES
    return fits and all(is_token(token) and is_number(bias, -100, 100) for token, bias in value.items())  # type: ignore[attr-defined]


_GRAMMARS = ("json_schema", "regex", "choice")
_SWITCH: _Rule = lambda x: isinstance(x, bool), "True or False"
_SHARE: _Rule = lambda x: is_number(x, 1e-30, 1), "a number above 0 and at most 1"
_SEQUENCE = f"lists of 1 to {limits.MAX_SEQUENCE_TOKENS} token ids"
_RULES: dict[str, _Rule] = {
    "n": _integer(1, limits.MAX_SAMPLES),
    "seed": (lambda x: is_integer(x, 0, 2**64 - 1), "an integer from 0 to 2**64 - 1"),
    "speculate": _SWITCH,
    "lora": (_is_text, "the name of an adapter"),
    "cache_salt": (_is_text, "a string that is not empty"),
    "logit_bias": (_is_bias, f"a dict from up to {limits.MAX_LOGIT_BIASES} token ids to numbers from -100 to 100"),
    "allowed_token_ids": (lambda x: is_list(x, is_token, 1), "a list of one or more token ids"),
    "repetition_penalty": _number(0.001, 1000),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "no_repeat_ngram_size": _integer(0, limits.MAX_NGRAM_SIZE),
    "bad_words": (
        lambda x: is_list(x, lambda word: _is_text(word) or _is_sequence(word), 0, limits.MAX_BAD_WORDS),
        f"a list of up to {limits.MAX_BAD_WORDS} strings or {_SEQUENCE}",
    ),
    "processor_args": (
        lambda x: is_list(x, is_number, 0, limits.MAX_PROCESSOR_ARGS),
        f"a list of up to {limits.MAX_PROCESSOR_ARGS} numbers",
    ),
    "json_schema": (lambda x: isinstance(x, Mapping | str), "a dict or a JSON string"),
    "regex": (lambda x: isinstance(x, str), "a string"),
    "choice": (lambda x: is_list(x, lambda option: isinstance(option, str), 1), "a list of one or more strings"),
    "temperature": (lambda x: is_number(x, 0), "a number of at least 0"),
    "top_k": (lambda x: is_integer(x, -1), "a positive integer, or 0 for no limit"),
    "top_p": _number(0, 1),
    "top_p_decay": _SHARE,
    "top_p_min": _SHARE,
    "top_p_reset_token_id": (is_token, "a token id"),
    "min_p": _number(0, 1),
    "max_tokens": (lambda x: is_integer(x, 1), "an integer of at least 1"),
    "min_tokens": _integer(0, 2**31 - 1),
    "ignore_eos": _SWITCH,
    "stop": (
        lambda x: _is_stop(x) or is_list(x, _is_stop, 0, limits.MAX_STOPS),
        f"up to {limits.MAX_STOPS} strings of 1 to {limits.MAX_STOP_CHARACTERS} characters",
    ),
    "stop_token_ids": (lambda x: is_list(x, is_token, 0, limits.MAX_STOPS), f"a list of up to {limits.MAX_STOPS} ids"),
    "stop_token_sequences": (
        lambda x: is_list(x, _is_sequence, 0, limits.MAX_STOPS),
        f"a list of up to {limits.MAX_STOPS} {_SEQUENCE}",
    ),
    "include_stop_str_in_output": _SWITCH,
    "logprobs": _integer(0, limits.MAX_LOGPROBS),
    "logprobs_mode": (lambda x: x in ("raw_logprobs", "processed_logprobs"), "'raw_logprobs' or 'processed_logprobs'"),
    "prompt_logprobs": _integer(0, limits.MAX_LOGPROBS),
    "return_prompt_logits": _SWITCH,
    "return_generation_logits": _SWITCH,
}
