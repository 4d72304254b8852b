"""Text and chats to token ids, through a model's own transformers tokenizer."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import jinja2

from specjax.engine.detokenizer import Detokenizer
from specjax.errors import CheckpointError, ConfigError, DrafterError, RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Message = Mapping[str, str]

_TABLE_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """The part of a transformers tokenizer that generation needs."""

    def __init__(self, hf_tokenizer: PreTrainedTokenizerFast) -> None:
        self._hf = hf_tokenizer

    @classmethod
    def from_folder(cls, folder: str | Path) -> Tokenizer | None:
        """Load a checkpoint's tokenizer, or return None if it has none. Code in the folder is never run."""
        return cls._load(folder) if any(Path(folder, name).exists() for name in _TABLE_FILES) else None

    @classmethod
    def of(cls, source: str | Path | PreTrainedTokenizerFast) -> Tokenizer:
        """The tokenizer in a folder or under a hub id, or a transformers tokenizer that is loaded already."""
        if isinstance(source, str | Path):
            return cls._load(Path(source).expanduser() if Path(source).expanduser().is_dir() else source)
        if not hasattr(source, "backend_tokenizer"):
            raise ConfigError(f"tokenizer must be a folder, a hub id or a transformers tokenizer, not {source!r:.60}")
        return cls(source)

    @classmethod
    def _load(cls, source: str | Path) -> Tokenizer:
        loader = _import_transformers().AutoTokenizer
        try:
            return cls(loader.from_pretrained(source, trust_remote_code=False))
        except Exception as error:  # tokenizers reports a damaged file with a bare Exception
            raise CheckpointError(f"Cannot load the tokenizer in {source}: {_one_line(error)}") from error

    @property
    def eos_token_id(self) -> int | None:
        return self._hf.eos_token_id

    def token_table(self) -> dict[str, int]:
        """The id of every token, added ones included."""
        return self._hf.get_vocab()

    def encode(self, text: str) -> list[int]:
        """The ids of a raw prompt, after a BOS if the model expects one."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a conversation in the model's chat template, up to where the assistant's reply starts."""
        if not self._hf.chat_template:
            raise RequestError("This model has no chat template. Give it plain text, with --raw or LLM.generate.")
        _check_messages(messages)
        try:
            text = self._hf.apply_chat_template(
                [dict(message) for message in messages], add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The model's chat template failed on these messages: {_one_line(error)}") from error
        # The template writes its own BOS.
        return self._encode(str(text), add_special_tokens=False)

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        """A decoder for the tokens that follow this prompt."""
        return Detokenizer(self._hf.backend_tokenizer, prompt_ids)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt holds a lone surrogate, U+{ord(text[error.start]):04X}, which is not text. "
                "Check that it was saved and read as UTF-8."
            ) from error
        # Quiet, because the tokenizer's own length limit is often not the model's.
        return self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def check_same_tokens(target: Tokenizer, drafter: Tokenizer) -> None:
    """Refuse a drafter whose ids mean other tokens than the target's. Either table may run on past the other."""
    ours, theirs = target.token_table(), drafter.token_table()
    last_shared = min(max(ours.values()), max(theirs.values()))
    token_id, token = min(((i, token) for token, i in ours.items() ^ theirs.items()), default=(last_shared + 1, ""))
    if token_id <= last_shared:
        raise DrafterError(
            f"The drafter's tokenizer differs from the target's: {token!r} has {_id_in(ours, token)} in the target "
            f"and {_id_in(theirs, token)} in the drafter. Use a drafter with the target's tokenizer, or 'ngram'."
        )


def _id_in(table: Mapping[str, int], token: str) -> str:
    return f"id {table[token]}" if token in table else "no id"


def _check_messages(messages: Sequence[Message]) -> None:
    example = '{"role": "user", "content": "Hi"}'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"A chat must be a list of one or more messages, such as [{example}].")
    for index, message in enumerate(messages):
        for field in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(field), str):
                raise RequestError(f"messages[{index}] needs a {field!r} that is a string, as in {example}.")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _import_transformers() -> ModuleType:
    """Import transformers, which is slow, without its warning that PyTorch is missing."""

    def is_useful(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_useful)
    try:
        import transformers
    finally:
        logger.removeFilter(is_useful)
    return transformers
