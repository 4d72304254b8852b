"""From a user's files to examples, and to prompts that the target has yet to answer."""

import array
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from specjax.errors import RequestError
from specjax.paths import expand
from specjax.text.messages import Message, for_template
from specjax.text.prompt_files import as_question, has_entries, read_entries, read_prompts, read_text
from specjax.text.prompt_length import TooLongError
from specjax.text.tokenizer import Tokenizer
from specjax.train.data.long_text import encode_long
from specjax.train.settings import Plan

type Prompt = Sequence[int]  # empty if it is too long to answer

# A conversation is read this far, which is well past --max-length: a template may leave out earlier reasoning.
_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN = 2**18, 64

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Example:
    tokens: Int[np.ndarray, " T"]
    taught: Bool[np.ndarray, " T"]  # the tokens that the drafter learns to predict

    @classmethod
    def answered(cls, prompt: Sequence[int], answer: Sequence[int]) -> "Example":
        tokens = np.array([*prompt, *answer], np.int32)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt))

    def cut(self, length: int) -> "Example":
        if len(self.tokens) <= length:
            return self
        return Example(self.tokens[:length].copy(), self.taught[:length].copy())  # a view would keep the rest

    @property
    def is_useful(self) -> bool:
        """A drafter needs a state and the token after it, so the third token is the first that it can predict."""
        return bool(self.taught[2:].any())


_NOTHING = Example.answered([], [])


def read_data(plan: Plan, tokenizer: Tokenizer) -> tuple[list[Example], list[Prompt]]:
    found: list[Example | Prompt] = []
    for path in plan.prompts:
        found += [_prompt(question.turns[0], tokenizer, plan) for question in read_prompts(path)]
    for path in _files(plan.data):
        if not has_entries(path):
            found += _pieces(read_text(path), tokenizer, plan.max_length)
            continue
        for where, entry in read_entries(path):
            try:
                found += _entry(entry, where, tokenizer, plan)
            except RequestError as error:
                raise RequestError(f"{where}: {str(error).removeprefix(where + ': ')}") from None
    examples = [item for item in found if isinstance(item, Example)]
    return examples, [item for item in found if not isinstance(item, Example)]


def shared_start(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in map(expand, paths):
        if not path.is_dir():
            yield path
            continue
        for file in sorted(path.rglob("*")):
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
                yield file


def _entry(entry: Any, where: str, tokenizer: Tokenizer, plan: Plan) -> Sequence[Example | Prompt]:
    match entry:
        case {"messages": turns} | {"conversations": turns}:
            return [_conversation(_messages(turns), entry.get("tools"), tokenizer, plan.max_length)]
        case {"text": str(text)}:
            return _pieces(text, tokenizer, plan.max_length)
        case str() | {"prompt": _} | {"turns": _}:
            return [_prompt(as_question(entry, where).turns[0], tokenizer, plan)]
    raise RequestError('expected "messages", "conversations", "text", "prompt" or "turns"')


def _prompt(text: str, tokenizer: Tokenizer, plan: Plan) -> Prompt:
    try:
        if plan.raw or not tokenizer.chat_template:
            return array.array("i", tokenizer.encode(text, limit=plan.max_length))
        return array.array(
            "i", tokenizer.chat_ids([{"role": "user", "content": text}], None, {}, limit=plan.max_length)
        )
    except TooLongError:
        return ()


def _pieces(text: str, tokenizer: Tokenizer, length: int) -> list[Example]:
    """Each piece starts with the BOS, if the model has one, as a prompt would."""
    ids = encode_long(tokenizer, text)
    specials = tokenizer.encode("")
    start = ids[: shared_start(specials, ids[: len(specials)].tolist())]
    step = length - len(start)
    pieces = (np.concatenate([start, ids[at : at + step]]) for at in range(len(start), len(ids), step))
    return [Example(piece, np.arange(len(piece)) >= len(start)) for piece in pieces]


def _messages(turns: Any) -> list[Message]:
    """OpenAI's messages, which the tokenizer checks, or ShareGPT's."""
    if not isinstance(turns, list) or not turns:
        raise RequestError("a conversation must be a list of one or more messages")
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        match turn:
            case {"from": str(speaker), "value": text}:
                messages.append({"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text})
            case {"role": str()}:
                messages.append(turn)
            case _:
                raise RequestError(f'messages[{index}] needs "role" and "content", or "from" and "value"')
        if (role := messages[-1]["role"]) not in ("system", "developer", "user", "assistant", "tool"):
            raise RequestError(f"messages[{index}] has the unknown role {role!r}")
    return messages


def _conversation(messages: list[Message], tools: Any, tokenizer: Tokenizer, length: int) -> Example | Prompt:
    """One with no reply in it is a prompt."""
    if not tokenizer.chat_template:
        raise RequestError('the target has no chat template, so give it "text" and not conversations')
    most = max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * length)

    def encode(some: list[Message], *, asks: bool) -> list[int]:
        return tokenizer.chat_ids(some, tools, {"add_generation_prompt": asks}, limit=most)

    has_reply = any(message["role"] == "assistant" for message in messages[1:])
    messages = _start_of(messages, most)
    try:
        ids = encode(messages, asks=not has_reply)
    except TooLongError:
        return _NOTHING if has_reply else ()
    if not has_reply:
        return array.array("i", ids if len(ids) < length else ())
    taught = np.zeros(len(ids), bool)
    for index in range(1, len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        before = encode(messages[:index], asks=True)
        if len(before) > 2 * length:  # each reply encodes all that is before it, and the rest are cut off anyway
            break
        through = encode(messages[: index + 1], asks=False)
        taught[shared_start(ids, before) : shared_start(ids, through)] = True
    return Example(np.array(ids, np.int32), taught).cut(length)


def _start_of(messages: list[Message], characters: int) -> list[Message]:
    """Those within about this many characters. All are checked."""
    for index, message in enumerate(for_template(messages)):
        content = message["content"]
        if len(content) >= characters:
            return [*messages[:index], {**messages[index], "content": content[: max(characters, 1)]}]
        characters -= len(content) + len(message["role"])
    return messages
