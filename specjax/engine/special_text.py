"""Keeps what a message says from being read as the special tokens that frame it."""

import functools
import re
import secrets
from collections.abc import Mapping
from typing import Any

import tokenizers


class SpecialText:
    """Breaks up special-token text before a template runs, and spells it out in ordinary tokens afterwards."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens = {i: token for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        longest_first = sorted((token.content for token in self._tokens.values()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Digits pass through any filter of a template's unchanged, and nobody who writes a message knows these.
        self._mark = str(10**30 + secrets.randbelow(10**30))

    def hide(self, value: Any) -> Any:
        """A copy with a mark inside each special token of each string, keys included."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + self._mark + self.hide(match[0][1:]), value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def is_in(self, text: str) -> bool:
        return self._mark in text

    def encode(self, text: str) -> list[int]:
        """The ids of a template's output, in which only the special tokens without a mark count as such."""
        twin, aliases, true_ids = self._twin
        text = self._special.sub(lambda match: aliases[match[0]], text).replace(self._mark, "")
        return [true_ids.get(i, i) for i in twin.encode_batch_fast([text], add_special_tokens=False)[0].ids]

    @functools.cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows the special tokens only under secret aliases, which split a text just as they do."""
        twin = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        twin.no_truncation()
        twin.no_padding()
        twin.encode_special_tokens = True
        secret = secrets.token_hex(16)
        aliases = {token.content: f"<{secret}:{i}>" for i, token in self._tokens.items()}
        twin.add_tokens(
            [
                tokenizers.AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in self._tokens.values()
            ]
        )
        originals = {aliases[token.content]: token_id for token_id, token in self._tokens.items()}
        added = twin.get_added_tokens_decoder().items()
        return twin, aliases, {i: originals[token.content] for i, token in added if token.content in originals}
