"""The bodies of requests."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, ValidationInfo, field_validator, model_validator

from specjax.engine.params.controls import GRAMMARS
from specjax.engine.params.sampling import SamplingParams
from specjax.serve.errors import ApiError
from specjax.serve.json_object import ClosedObject, Json, any_of, one_of, refusal
from specjax.serve.openai.beams import BeamFields

_NOT_OVER_HTTP = ("lora", *GRAMMARS, "processor_args", "return_prompt_logits", "return_generation_logits")
# `SamplingParams` checks these itself. A body declares only those of them that OpenAI defines otherwise.
_SAMPLING = frozenset(field.name for field in dataclasses.fields(SamplingParams)).difference(_NOT_OVER_HTTP)
INERT = ("metadata", "store", "service_tier", "request_id", "prompt_cache_retention", "prompt_cache_options")
# Of a chat's fields, those that the APIs with one reply and no logprobs take beside their own.
ONE_REPLY_FIELDS = _SAMPLING.difference(("n", "max_tokens", "logprobs", "logprobs_mode", "prompt_logprobs")).union(
    ("chat_template_kwargs", "structured_outputs", "truncate_prompt_tokens")
)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_Schema = Annotated[Json | str | None, any_of(dict, str)]


class _StreamOptions(ClosedObject):
    unchecked = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class _StructuredOutputs(ClosedObject):
    json_object: bool = False
    json_schema: _Schema = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[Any] | None = None
    grammar: str | None = None
    structural_tag: _Schema = None


class _NamedSchema(ClosedObject):
    unchecked = ("name", "description", "strict")

    json_schema: Json = Field(alias="schema")


class _ResponseFormat(ClosedObject):
    type: Annotated[str, one_of("text", "json_object", "json_schema")]
    json_schema: Any = Field(default_factory=dict)

    def to_schema(self) -> Json | None:
        where = "response_format.json_schema"
        if self.type == "json_schema":
            return _NamedSchema.read(self.json_schema, where).json_schema
        if "json_schema" in self.model_fields_set:
            raise refusal(where, "is not supported by this server", "unsupported_parameter")
        return {"type": "object"} if self.type == "json_object" else None


class _TextPart(ClosedObject):
    type: Annotated[str, one_of("text")]
    text: str


class _Prediction(ClosedObject):
    type: Annotated[str, one_of("content")] = "content"
    content: Annotated[str | list[Any], any_of(str, list)]

    def to_text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(_TextPart.read(part, "prediction.content").text for part in self.content)


class ModelRequest(ClosedObject):
    """Read it with the `Served` model as the context."""

    model: str | None = None

    @field_validator("model")
    @classmethod
    def _served(cls, name: str, info: ValidationInfo) -> str:
        """An unknown model is a 404, whatever else is wrong."""
        served: Any = info.context
        served.check_name(name)
        return name


class GenerationRequest(BeamFields, ModelRequest):
    """What chats and completions share."""

    unchecked: ClassVar[Collection[str]] = _SAMPLING.union(INERT)
    neutral: ClassVar[Mapping[str, Any]] = {
        "spaces_between_special_tokens": True,
        "truncation_side": "left",
    }

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    n: int = 1
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: str | None = None
    seed: int | None = None
    logit_bias: dict[Any, Any] | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: _Schema = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[Any] | None = None
    allowed_token_ids: list[Any] | None = None
    prediction: _Prediction | None = None
    truncate_prompt_tokens: int | None = None

    def controls(self) -> Json:
        """Keywords for `SamplingParams`."""
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _SAMPLING}
        given |= {"seed": self.seed, "logit_bias": self.logit_bias, "allowed_token_ids": self.allowed_token_ids}
        given["prediction"] = self.prediction and self.prediction.to_text()
        return {name: value for name, value in given.items() if value is not None} | self._grammar()

    def truncated(self, ids: list[int], context: int, max_tokens: int | None) -> list[int]:
        """The end of a prompt. For -1, it is as much as leaves room for the reply."""
        kept = self.truncate_prompt_tokens
        if kept == -1:
            kept = max(context - (max_tokens or 1), 1)
        return ids if kept is None else ids[-kept:]

    def _grammar(self) -> Json:
        outputs = self.structured_outputs
        given = [
            ("json_schema", self.response_format and self.response_format.to_schema()),
            ("json_schema", {"type": "object"} if outputs.json_object else None),
            *((kind, getattr(outputs, kind)) for kind in GRAMMARS),
            ("json_schema", self.guided_json),
            ("regex", self.guided_regex),
            ("choice", self.guided_choice),
            ("grammar", self.guided_grammar),
        ]
        given = [(kind, value) for kind, value in given if value is not None]
        if len(given) > 1:
            raise ApiError("Give only one of response_format, structured_outputs and the guided_ fields.")
        return dict(given)

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _some_tokens(cls, count: int) -> int:
        if count < 1 and count != -1:
            raise ValueError("must be at least 1, or -1 for as many as fit")
        return count

    @field_validator("seed")
    @classmethod
    def _unsigned(cls, seed: int) -> int:
        """OpenAI's seeds are signed, and ours are not."""
        return seed + 2**64 if -(2**63) <= seed < 0 else seed

    @field_validator("logit_bias")
    @classmethod
    def _by_token_id(cls, biases: Json) -> dict[int, Any] | None:
        try:
            return {int(token): bias for token, bias in biases.items()} or None
        except ValueError:
            raise ValueError("must have token ids as its keys") from None

    @field_validator("response_format", mode="before")
    @classmethod
    def _none_if_empty(cls, value: Any) -> Any:
        return None if isinstance(value, dict) and all(item is None for item in value.values()) else value

    @field_validator("allowed_token_ids")
    @classmethod
    def _each_once(cls, ids: list[Any]) -> list[Any]:
        """So that the list that every sample goes through is no longer than the vocabulary."""
        return list(dict.fromkeys(ids)) if set(map(type, ids)) == {int} else ids


class ChatRequest(GenerationRequest):
    neutral: ClassVar[Mapping[str, Any]] = {
        **GenerationRequest.neutral,
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
    }

    messages: list[Any]  # these and the tools are counted first, and then read one by one
    tools: list[Any] = Field(default_factory=list)
    parallel_tool_calls: bool = True
    tool_choice: Annotated[str | Json, any_of(str, dict)] = "auto"
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Annotated[str, one_of(*EFFORTS)] | None = None
    include_reasoning: bool = True
    add_special_tokens: bool = False


class CompletionRequest(GenerationRequest):
    neutral: ClassVar[Mapping[str, Any]] = {**GenerationRequest.neutral, "suffix": ""}

    prompt_embeds: str | None = None
    prompt: Annotated[str | list[Any], any_of(str, list)]
    echo: bool = False
    logprobs: int | None = None
    max_tokens: int = 16
    add_special_tokens: bool = True
    best_of: Any = None

    @model_validator(mode="before")
    @classmethod
    def _embeds_need_no_prompt(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("prompt_embeds") and value.get("prompt") in (None, ""):
            return value | {"prompt": []}
        return value


class LoraRequest(ClosedObject):
    lora_name: str


class LoadLoraRequest(LoraRequest):
    lora_path: str
