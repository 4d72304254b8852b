"""The model as the endpoints see it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from specjax.errors import ConfigError
from specjax.serve.errors import ApiError
from specjax.serve.settings import ServerSettings
from specjax.text.parsers import reasoning, tool_formats
from specjax.text.parsers.calls.base import ToolFormat
from specjax.text.parsers.calls.declared import CALLS_FIELD, DeclaredCalls
from specjax.text.parsers.reasoning import ReasoningFormat

if TYPE_CHECKING:
    from specjax.engine.llm import LLM
    from specjax.text.tokenizer import Tokenizer

_DECLARED = "response_template"


@dataclasses.dataclass(frozen=True)
class Served:
    settings: ServerSettings
    tokenizer: Tokenizer
    max_model_len: int
    chat_defaults: dict[str, Any]
    tool_parser: str | None
    reasoning_parser: str | None
    loras: Callable[[], list[str]]
    media_limits: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, llm: LLM, settings: ServerSettings) -> Self:
        tokenizer = need_tokenizer(llm.tokenizer)
        if settings.served_model_name in llm.loras:
            raise ConfigError(f"The model and one of its adapters are both called {settings.served_model_name!r}")
        template = tokenizer.chat_template or ""
        tools = tool_formats.ALIASES.get(settings.tool_call_parser, settings.tool_call_parser)
        thoughts = reasoning.ALIASES.get(settings.reasoning_parser, settings.reasoning_parser)
        defaults = llm.generation_defaults if settings.generation_config and not llm.is_encoder_decoder else {}
        return cls(
            settings,
            tokenizer,
            llm.max_model_len,
            chat_defaults={name: value for name, value in defaults.items() if name != "max_tokens"},
            tool_parser=_detected_calls(tokenizer) if tools == "auto" else tools,
            reasoning_parser=reasoning.detect_reasoning(template) if thoughts == "auto" else thoughts,
            loras=lambda: llm.loras,
            media_limits=llm.media_limits,
        )

    @property
    def max_body_bytes(self) -> int:
        return self.settings.max_body_bytes + (self.settings.max_media_bytes if self.media_limits else 0)

    @property
    def tool_format(self) -> ToolFormat | None:
        if self.tool_parser == _DECLARED:
            return DeclaredCalls(self.tokenizer.response_template or {})
        return tool_formats.FORMATS.get(self.tool_parser or "")

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return reasoning.FORMATS.get(self.reasoning_parser or "")

    def describe(self) -> str:
        """What was chosen without being asked for."""
        defaults = ", ".join(f"{name}={value}" for name, value in self.chat_defaults.items())
        return (
            f"Context: {self.max_model_len} tokens. Tool calls: {self.tool_parser or 'none'}. "
            f"Reasoning: {self.reasoning_parser or 'none'}. Chat defaults: {defaults or 'none'}."
        )

    @property
    def names(self) -> list[str]:
        """The model, then its adapters."""
        return [self.settings.served_model_name, *self.loras()]

    def check_name(self, name: str) -> None:
        if name not in self.names:
            raise ApiError(
                f"The model {name[:100]!r} does not exist. This server has {', '.join(map(repr, self.names))}.",
                status=404,
                param="model",
                code="model_not_found",
            )


def _detected_calls(tokenizer: Tokenizer) -> str | None:
    """Our own formats come first, as they stream a call's arguments and can enforce them."""
    is_declared = CALLS_FIELD in (tokenizer.response_template or {}).get("fields", ())
    return tool_formats.detect_format(tokenizer.chat_template or "") or (_DECLARED if is_declared else None)


def need_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise ConfigError("A server needs a tokenizer, and this model has none. Give one with --tokenizer.")
    return tokenizer
