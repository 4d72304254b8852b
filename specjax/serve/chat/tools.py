"""A request's tools, and which of them the reply may call."""

import dataclasses
import re
from typing import Annotated, Any

from pydantic import Field, field_validator

from specjax.serve.errors import ApiError
from specjax.serve.json_object import JsonObject, one_of, refusal
from specjax.serve.openai.protocol import ChatRequest
from specjax.text.parsers.calls.base import ToolFormat

_MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Tools:
    shown: list[dict[str, Any]]  # what the prompt lists
    schemas: dict[str, dict[str, Any]]  # of the functions that the reply may call, by name
    strict: frozenset[str]  # those of them whose arguments must fit
    required: bool
    parallel: bool

    @property
    def enforced(self) -> bool:
        return self.required or bool(self.strict)


class _Function(JsonObject):
    parameters: dict[str, Any] | None = None
    strict: bool = False
    name: str

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise ValueError("must be 1 to 128 letters, digits or any of _-.:/")
        return name


class _Tool(JsonObject):
    type: Annotated[str, one_of("function")]
    function: Annotated[_Function, Field(default_factory=dict, validate_default=True)]


class _AllowedTools(JsonObject):
    mode: Annotated[str, one_of("auto", "required")]
    tools: list[Any]


class _AllowedToolsChoice(JsonObject):
    allowed_tools: Annotated[_AllowedTools, Field(default_factory=dict, validate_default=True)]


def read_tools(body: ChatRequest, tool_format: ToolFormat | None) -> Tools | None:
    """None if the reply may call nothing."""
    shown = body.tools
    _check_count(shown, "tools")
    functions = {_function_name(tool, f"tools[{index}]"): tool["function"] for index, tool in enumerate(shown)}
    if len(functions) < len(shown):
        raise refusal("tools", "lists a name twice")
    choice = body.tool_choice
    mode, names = (choice, list(functions)) if isinstance(choice, str) else _narrow_choice(choice)
    if isinstance(choice, str) and choice not in ("none", "auto", "required"):
        raise refusal("tool_choice", 'must be "none", "auto", "required" or an object')
    for name in names:
        if name not in functions:
            raise refusal("tool_choice", f"names {name}, which is not in tools")
    if mode == "required" and not names:
        raise refusal("tool_choice", "requires a call, and there are no tools")
    if mode == "none" or not names:
        return None
    if tool_format is None:
        raise ApiError(
            "This model's chat template writes tool calls in no format that the server knows. "
            "If the model uses one of them, start the server with --tool-call-parser.",
            param="tools",
        )
    return Tools(
        shown,
        schemas={name: functions[name].get("parameters") or {} for name in names},
        strict=frozenset(name for name in names if functions[name].get("strict")),
        required=mode != "auto",
        parallel=body.parallel_tool_calls and mode != "named",
    )


def _narrow_choice(choice: dict[str, Any]) -> tuple[str, list[str]]:
    if choice.get("type") != "allowed_tools":
        return "named", [_function_name(choice, "tool_choice")]
    allowed = _AllowedToolsChoice.read(choice, "tool_choice").allowed_tools
    where = "tool_choice.allowed_tools.tools"
    _check_count(allowed.tools, where)
    return allowed.mode, [_function_name(tool, f"{where}[]") for tool in allowed.tools]


def _check_count(tools: list[Any], where: str) -> None:
    if len(tools) > _MAX_TOOLS:
        raise refusal(where, f"may list at most {_MAX_TOOLS} tools")


def _function_name(tool: Any, where: str) -> str:
    return _Tool.read(tool, where).function.name
