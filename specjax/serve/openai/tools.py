"""A request's tools, and the grammar that holds a model to them."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, field_validator

from specjax.errors import RequestError
from specjax.grammar import escape, schema_regex
from specjax.grammar.automaton import check_length
from specjax.grammar.patterns import either
from specjax.serve.errors import ApiError
from specjax.serve.openai.json_object import JsonObject, one_of, refusal
from specjax.serve.openai.protocol import ChatRequest
from specjax.text.parsers.tool_formats import ToolFormat
from specjax.text.parsers.tool_parser import ToolCallParser

_MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Tools:
    tool_format: ToolFormat
    shown: list[dict[str, Any]]  # what the prompt lists
    callable: dict[str, dict[str, Any]]  # the functions that the reply may call, by name
    required: bool
    parallel: bool

    @property
    def enforced(self) -> bool:
        return self.required or any(function.get("strict") for function in self.callable.values())

    def parser(self) -> ToolCallParser:
        return ToolCallParser(self.tool_format, self.callable, parallel=self.parallel)

    def regex(self, grammar: Mapping[str, Any]) -> str:
        """Matches valid calls and, unless one is required, an answer: in the request's own grammar, if it has one."""
        opener, closer = self.tool_format.opener, self.tool_format.closer
        calls = self._any_call()
        if opener:  # Llama 3's template, which has none, takes only one call a turn
            calls = escape(f"{opener}\n") + calls + escape(f"\n{closer}")
            calls = rf"(?:{calls}\n?)+" if self.parallel else calls
        if self.required:
            return calls
        if grammar:
            return either([calls, _as_regex(grammar)])
        return f"{_without(opener)}(?:{calls})?" if opener else either([calls, r"[^{ \t\r\n](?s:.*)"])

    def _any_call(self) -> str:
        calls = []
        for name, function in self.callable.items():
            schema, head = function.get("parameters"), f'{{"name": "{name}", "{self.tool_format.arguments_key}": '
            try:
                arguments = schema_regex({"type": "object"} | schema) if schema else escape("{}")
            except RequestError as error:
                raise ApiError(f"The parameters of {name} cannot be enforced. {error}", param="tools") from None
            calls.append(escape(head) + arguments + escape("}"))
            check_length("".join(calls), "the regex for these tools")
        return either(calls)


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
            "If the model uses Hermes' or Llama 3's, start the server with --tool-call-parser.",
            param="tools",
        )
    allowed = {name: functions[name] for name in names}
    parallel = body.parallel_tool_calls and mode != "named"
    return Tools(tool_format, shown, allowed, required=mode != "auto", parallel=parallel)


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


def _as_regex(grammar: Mapping[str, Any]) -> str:
    if "json_schema" in grammar:
        return schema_regex(grammar["json_schema"])
    return grammar["regex"] if "regex" in grammar else either(map(escape, grammar["choice"]))


def _without(tag: str) -> str:
    """Matches any text that lacks this tag, whose first character must occur in it only once."""
    first, starts = escape(tag[0]), [escape(tag[:size]) for size in range(1, len(tag))]
    strays = [f"{start}[^{first}{escape(following)}]" for start, following in zip(starts, tag[1:], strict=True)]
    return f"(?:[^{first}]|{either(starts)}*{either(strays)})*{either(starts)}*"
