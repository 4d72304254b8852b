"""How model families write a tool call."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ToolFormat:
    """A call is the JSON object {"name": ..., `arguments_key`: {...}}, between an opener and a closer."""

    opener: str  # without one, calls count only where no content has come before
    closer: str
    arguments_key: str


FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>", "arguments"),
    # Llama 3 may start with <|python_tag|>, which is special and so never reaches the text.
    "llama3_json": ToolFormat("", ";", "parameters"),
}


def detect_format(template: str) -> ToolFormat | None:
    """The format that a chat template teaches, if it is one of ours."""
    if "<function=" in template or "<arg_key>" in template:  # arguments in XML, some inside Hermes' tags
        return None
    if "<tool_call>" in template:
        return FORMATS["hermes"]
    return FORMATS["llama3_json"] if '"parameters": ' in template else None
