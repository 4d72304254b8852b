"""How much a model may think, in the terms of its template or as a budget of tokens, and how much it did."""

import re
from collections.abc import Sequence

from specjax.serve.json_object import Json, refusal
from specjax.serve.served import Served

# For a model that has no levels of its own.
BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": None, "xhigh": None, "max": None}

_SWITCHES = {"enable_thinking": re.compile("enable_thinking"), "thinking": re.compile(r"if (not )?thinking\b(?!_)")}
_OWN_NONE = re.compile(r"""reasoning_effort[^\n]*['"]none['"]""")


def template_arguments(effort: str | None, served: Served) -> Json:
    if effort is None:
        return {}
    if served.reasoning is None and effort != "none":
        raise refusal("reasoning_effort", "needs a model that reasons, and this one's template has no place for it")
    template = served.tokenizer.chat_template or ""
    arguments: Json = {}
    switch = thinking_switch(served)
    if switch:
        arguments[switch] = effort != "none"
    if "reasoning_effort" in template and (effort != "none" or _OWN_NONE.search(template)):
        arguments["reasoning_effort"] = effort
    return arguments


def budget_for(effort: str | None, served: Served) -> int | None:
    """What the template cannot be told."""
    if effort is None or served.reasoning is None:
        return None
    arguments = template_arguments(effort, served)
    is_told = bool(arguments) if effort == "none" else "reasoning_effort" in arguments
    return None if is_told else BUDGETS[effort]


def thought_tokens(ids: Sequence[int], closer: str, served: Served) -> int:
    """Of a reply that starts with a thought: how many tokens that takes, with its tags."""
    tokenizer = served.tokenizer
    own = tokenizer.backend.token_to_id(closer)
    if own is not None:
        return ids.index(own) + 1 if own in ids else len(ids)
    tag = closer.encode()
    tail = b""
    for count, token in enumerate(ids, 1):
        tail = tail[-len(tag) :] + tokenizer.token_bytes(token)
        if tag in tail:
            return count
    return len(ids)


def thinking_switch(served: Served) -> str | None:
    """The argument of the template that turns thinking on and off."""
    template = served.tokenizer.chat_template or ""
    return next((name for name, use in _SWITCHES.items() if use.search(template)), None)
