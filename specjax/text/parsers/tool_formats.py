"""The formats of tool calls by name, and which of them a chat template teaches. Names are vLLM's where it has one."""

from specjax.text.parsers.calls.base import ToolFormat
from specjax.text.parsers.calls.gemma import GemmaCalls
from specjax.text.parsers.calls.harmony import HarmonyCalls
from specjax.text.parsers.calls.json_objects import JsonCalls, JsonListCalls
from specjax.text.parsers.calls.named import NamedCalls
from specjax.text.parsers.calls.xml import XmlCalls

FORMATS: dict[str, ToolFormat] = {
    "hermes": JsonCalls("<tool_call>", "</tool_call>"),
    # Llama 3 may start with <|python_tag|>, which is special and so never reaches the text.
    "llama3_json": JsonCalls("", ";", "parameters"),
    "mistral": JsonListCalls("[TOOL_CALLS]", ""),
    "mistral_args": NamedCalls("[TOOL_CALLS]", "", "[ARGS]", "[CALL_ID]"),
    "granite": JsonListCalls("<|tool_call|>", ""),
    "phi4_mini_json": JsonListCalls("<|tool_call|>", "<|/tool_call|>"),
    "nemotron_json": JsonListCalls("<TOOLCALL>", "</TOOLCALL>"),
    "glm4": NamedCalls("", "", "\n"),
    "qwen3_coder": XmlCalls("<tool_call>", "</tool_call>"),
    "gemma4": GemmaCalls("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": GemmaCalls("<start_function_call>", "<end_function_call>", "<escape>"),
    "openai": HarmonyCalls(),
}
ALIASES = {"qwen3_xml": "qwen3_coder", "granite4": "hermes"}

# The first whose marks are all in a template is its format.
_MARKS: list[tuple[tuple[str, ...], str | None]] = [
    (("<|channel|>", "<|call|>"), "openai"),
    (("<|tool_call>",), "gemma4"),
    (("<start_function_call>",), "functiongemma"),
    (("<tool_call>", "<function=", "<parameter="), "qwen3_coder"),
    (("<function=",), None),
    (("<arg_key>",), None),
    (("<tool_call>",), "hermes"),
    (("[TOOL_CALLS]", "[ARGS]"), "mistral_args"),
    (("[TOOL_CALLS]",), "mistral"),
    (("<TOOLCALL>",), "nemotron_json"),
    (("<|/tool|>",), "phi4_mini_json"),
    (("<|tool_call|>",), "granite"),
    (("[gMASK]", "metadata", "tools"), "glm4"),
    (('"parameters": ',), "llama3_json"),
]


def detect_format(template: str) -> str | None:
    return next((name for marks, name in _MARKS if all(mark in template for mark in marks)), None)
