"""A conversation's token ids, and the state in which they leave the reply."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from specjax.serve.chat.history import read_messages, with_tools_listed
from specjax.serve.chat.thinking import template_arguments, thinking_switch
from specjax.serve.chat.tools import Tools
from specjax.serve.json_object import Json, refusal
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.served import Served
from specjax.text import prompt_length
from specjax.text.media_parts import MediaPart, take_media
from specjax.text.parsers.calls import harmony

_TAIL = 24  # tokens: enough for an opening tag that is spelled out, and the line breaks after it


class ChatPrompt(NamedTuple):
    ids: list[int]
    said: str  # the start of the reply, where the prompt holds it
    may_think: bool = False  # whether the model has yet to choose if it starts with a thought
    media: Sequence[MediaPart] = ()  # the ids have one placeholder for each


def chat_prompt(body: ChatRequest, tools: Tools | None, served: Served, limit: int | None) -> ChatPrompt:
    prompt_length.check_count(len(body.messages), "messages", limit)
    messages, media = take_media(body.messages, served.media_limits)
    if media and body.truncate_prompt_tokens:
        raise refusal("truncate_prompt_tokens", "cannot cut a chat that has images or audio")
    return _templated(body, messages, tools, served, limit)._replace(media=media)


def _templated(
    body: ChatRequest, given: list[Any], tools: Tools | None, served: Served, limit: int | None
) -> ChatPrompt:
    tokenizer = served.tokenizer
    template = tokenizer.chat_template or ""
    messages = read_messages(given, template, served.tool_format)
    messages, listed = with_tools_listed(messages, tools.shown if tools else None, template, served.tool_format)
    arguments = _template_arguments(body, served)

    def encode(chat: list[Json], **more: bool) -> list[int]:
        special = body.add_special_tokens
        return tokenizer.chat_ids(chat, listed, arguments | more, add_special_tokens=special, limit=limit)

    last = messages[-1]
    if not arguments.get("continue_final_message"):
        return _new_reply(encode(messages), served)
    if last["role"] != "assistant":
        return ChatPrompt(encode(messages), "")
    thought, answer = _thought_and_answer(last, served)
    if thought is None or len(messages) == 1:
        ids = encode(messages)
        if not (last["content"] or (served.tool_format and served.tool_format.frames_replies)):
            return _new_reply(ids, served)
        return ChatPrompt(ids, _before_content(ids, last["content"], served) + last["content"])
    # A template would close the thought, or rewrite it. So it follows a new reply's prompt, as it first did.
    assert served.reasoning
    switch = thinking_switch(served)
    ids = encode(
        messages[:-1], continue_final_message=False, add_generation_prompt=True, **({switch: True} if switch else {})
    )
    said = served.reasoning.opener + served.reasoning.padding
    if _opening(ids, served) is None:
        ids += tokenizer.encode(said, add_special_tokens=False)
    ids += tokenizer.encode_as_text(thought, limit=limit)
    if answer is None:
        return ChatPrompt(ids, said + thought)
    ids += tokenizer.encode(served.reasoning.closer, add_special_tokens=False)
    ids += tokenizer.encode_as_text(answer, limit=limit)
    return ChatPrompt(ids, said + thought + served.reasoning.closer + answer)


def _new_reply(ids: list[int], served: Served) -> ChatPrompt:
    """A template opens the thought, or writes an empty one to rule thinking out, or leaves it to the model."""
    opening = _opening(ids, served)
    if served.reasoning is None or opening:
        return ChatPrompt(ids, opening or "")
    tail = served.tokenizer.backend.decode(ids[-_TAIL:], skip_special_tokens=False)
    return ChatPrompt(ids, "", may_think=not tail.rstrip().endswith(served.reasoning.closer))


def _template_arguments(body: ChatRequest, served: Served) -> Json:
    taken = body.chat_template_kwargs.keys() & {"self", "messages", "tools"}
    if taken:
        raise refusal("chat_template_kwargs", f"cannot set {min(taken)}")
    options = body.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
    defaults = served.settings.default_chat_template_kwargs or {}
    return {**defaults, **template_arguments(body.reasoning_effort, served), **body.chat_template_kwargs, **options}


def _thought_and_answer(message: Json, served: Served) -> tuple[str | None, str | None]:
    """Of a message that is still thinking, which has no answer, or that has its thought in its content."""
    reasoning = served.reasoning
    content = message["content"].lstrip()
    if reasoning is None or "tool_calls" in message:
        return None, None
    if not content:
        return message.get("reasoning_content") or None, None
    if not content.startswith(reasoning.opener):
        return None, None
    thought, closer, answer = content.removeprefix(reasoning.opener).lstrip().partition(reasoning.closer)
    return thought, answer if closer else None


def _opening(ids: list[int], served: Served, before: str = "") -> str | None:
    """The tag that opens reasoning, if the prompt ends with it and then with `before`."""
    if served.reasoning is None:
        return None
    tail = served.tokenizer.backend.decode(ids[-_TAIL - len(before.encode()) :], skip_special_tokens=False)
    is_open = tail.rstrip().removesuffix(before.strip()).rstrip().endswith(served.reasoning.opener)
    return served.reasoning.opener if is_open else None


def _before_content(ids: list[int], content: str, served: Served) -> str:
    """What the template wrote of a message ahead of its content."""
    if served.tool_format and served.tool_format.frames_replies:
        return harmony.FINAL
    return _opening(ids, served, before=content) or ""
