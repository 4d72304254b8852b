"""Longer prompts, made from the target's own short exchanges. They teach a drafter to copy from its context."""

import dataclasses
import random
from collections.abc import Sequence

from specjax.text.messages import Message
from specjax.text.tokenizer import Tokenizer
from specjax.train.data.examples import Prompt

_ABOUT_A_TEXT = (
    "Summarize the following text.\n\n{text}",
    "{text}\n\nWhat are the main points of this?",
    "Give me a short summary: {text}",
    "{text}\n\n{question}",
    "Answer from these notes.\n{text}\nQuestion: {question}",
    "{text}\n{question}",
)
_ABOUT_A_PARAGRAPH = (
    "Rewrite this in other words: {text}",
    "Correct any mistakes in this text:\n{text}",
    'Translate into French: "{text}"',
    "Put the facts of this text into JSON.\n\n{text}",
)
_FOLLOW_UPS = (
    "Make that shorter.",
    "Can you explain it again, step by step?",
    "Now rewrite your answer for a child.",
    "Are you sure? Check your answer.",
    "Give another example.",
    "Turn your reply into a list.",
)
_SHARE_OF_TEXTS, _SHARE_OF_PARAGRAPHS = 0.6, 0.2
_PARAGRAPH_TOKENS = 128  # a small model's answer goes round in circles later on
_FRAME_TOKENS = 96  # are left for the template and the question


@dataclasses.dataclass(frozen=True)
class Exchange:
    question: str
    answer: Prompt


def quoting_prompts(
    exchanges: Sequence[Exchange], count: int, width: int, tokenizer: Tokenizer, rng: random.Random
) -> list[Prompt]:
    """At most `count` of them, each of at most `width` tokens."""
    chats = (_chat(exchanges, width, tokenizer, rng) for _ in range(count))
    return [prompt for chat in chats if len(prompt := tokenizer.encode_chat(chat)) <= width]


def _chat(exchanges: Sequence[Exchange], width: int, tokenizer: Tokenizer, rng: random.Random) -> list[Message]:
    def text_of(ids: Prompt) -> str:
        return tokenizer.backend.decode(list(ids)).strip()

    subject = rng.choice(exchanges)
    paragraph = subject.answer[:_PARAGRAPH_TOKENS]
    kind = rng.random()
    if kind < _SHARE_OF_TEXTS:
        paragraphs = [paragraph]
        room = rng.uniform(0.25, 1) * (width - _FRAME_TOKENS) - len(paragraph)
        while (room := room - len(other := rng.choice(exchanges).answer[:_PARAGRAPH_TOKENS]) - 2) > 0:
            paragraphs.insert(rng.randrange(len(paragraphs) + 1), other)
        text = "\n\n".join(map(text_of, paragraphs))
        return [{"role": "user", "content": rng.choice(_ABOUT_A_TEXT).format(text=text, question=subject.question)}]
    if kind < _SHARE_OF_TEXTS + _SHARE_OF_PARAGRAPHS:
        text = text_of(paragraph[: rng.randrange(_PARAGRAPH_TOKENS // 8, _PARAGRAPH_TOKENS)])
        return [{"role": "user", "content": rng.choice(_ABOUT_A_PARAGRAPH).format(text=text)}]
    return [
        {"role": "user", "content": subject.question},
        {"role": "assistant", "content": text_of(subject.answer)},
        {"role": "user", "content": rng.choice(_FOLLOW_UPS)},
    ]
