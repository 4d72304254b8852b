"""Keeps what a message says from being read as the tokens that frame it."""

import functools
import json
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import tokenizers

# The tags around a reply's reasoning and its calls are part of its text, however a tokenizer flags them.
_REPLY_TAG = re.compile(r"[^\w\s].*(think|tool.?call).*[^\w\s]", re.IGNORECASE)
# Others are part of a reply only in a tokenizer that has the whole set: `<|end|>` is also Phi's EOS.
_REPLY_TAG_SETS = (
    {"<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"},  # gpt-oss
    {"<|channel>", "<channel|>", '<|"|>'},  # Gemma 4
    {"<start_function_call>", "<end_function_call>", "<escape>"},  # FunctionGemma
    {"[TOOL_CALLS]", "[ARGS]"},
    {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"},
)
_TAG = re.compile(r"[^\w\s].*[^\W_].*[^\w\s]")
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")  # templates often put these together from a role's name


def with_reply_tags_as_text(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """One whose decoding keeps the tags of reasoning and of calls. It is a copy if this one would drop them."""
    added = tokenizer.get_added_tokens_decoder().values()
    names = {token.content for token in added}
    in_sets = {tag for tags in _REPLY_TAG_SETS if tags <= names for tag in tags}
    special = {token.content for token in added if token.special}
    tags = {name for name in special if name in in_sets or _REPLY_TAG.fullmatch(name)}
    return _flagged(tokenizer, tags, special=False) if tags else tokenizer


class _Aliased(NamedTuple):
    tokenizer: tokenizers.Tokenizer
    aliases: dict[str, str]  # by a control token's text
    original_ids: dict[int, int]  # by an alias's id


class SpecialText:
    """Breaks up the text of control tokens before a template runs, and spells it out in ordinary tokens afterwards.

    A control token is a special one, or an added one that frames a chat. Other added tokens, such as runs of spaces,
    words and HTML, are how the model reads that text anywhere.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, templates: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._tokens = {i: token for i, token in added.items() if token.special or _frames(token.content, templates)}
        self.marker_ids = frozenset(i for i, token in self._tokens.items() if not _REPLY_TAG.fullmatch(token.content))
        self._control = re.compile(_any_of(token.content for token in self._tokens.values()))
        self._control_start = re.compile(f"(?={self._control.pattern})(.)", re.DOTALL)
        self._marker_start = re.compile(f"(?={_any_of(added[i].content for i in self.marker_ids)})(.)", re.DOTALL)
        # Digits pass through any filter of a template's unchanged, and nobody who writes a message knows these.
        self._mark = str(10**30 + secrets.randbelow(10**30))

    def hide(self, value: Any) -> Any:
        """A copy with a mark inside each control token of each string, keys included."""
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<1>{self._mark}", value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def hide_in_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """An assistant's text keeps the tags of its reasoning and its calls: it wrote them, and templates seek them."""
        if message["role"] != "assistant":
            return self.hide(message)
        content = self._marker_start.sub(rf"\g<1>{self._mark}", message["content"])
        return self.hide({**message, "content": ""}) | {"content": content}

    def with_aliases(self, text: str) -> str:
        """A template's output for `aliased_tokenizer`: only the control tokens without a mark will count as such."""
        aliases = self._aliased.aliases
        return self._control.sub(lambda match: aliases[match[0]], text).replace(self._mark, "")

    @property
    def aliased_tokenizer(self) -> tokenizers.Tokenizer:
        """A tokenizer that knows the control tokens only under secret aliases, which split a text just as they do."""
        return self._aliased.tokenizer

    def original_ids(self, aliased_ids: Iterable[int]) -> list[int]:
        originals = self._aliased.original_ids
        return [originals.get(i, i) for i in aliased_ids]

    @functools.cached_property
    def _aliased(self) -> _Aliased:
        tokenizer = _flagged(self._tokenizer, {token.content for token in self._tokens.values()}, special=True)
        tokenizer.encode_special_tokens = True
        secret = secrets.token_hex(16)
        aliases = {token.content: f"<{secret}:{i}>" for i, token in self._tokens.items()}
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in self._tokens.values()
            ]
        )
        originals = {aliases[token.content]: token_id for token_id, token in self._tokens.items()}
        added = tokenizer.get_added_tokens_decoder().items()
        original_ids = {i: originals[token.content] for i, token in added if token.content in originals}
        return _Aliased(tokenizer, aliases, original_ids)


def _frames(token: str, templates: str) -> bool:
    if _REPLY_TAG.fullmatch(token) or _BARRED.fullmatch(token) or any(token in tags for tags in _REPLY_TAG_SETS):
        return True
    opener = token.replace("/", "", 1)
    return bool(_TAG.fullmatch(token)) and (token in templates or opener in templates)


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _flagged(tokenizer: tokenizers.Tokenizer, tokens: Collection[str], *, special: bool) -> tokenizers.Tokenizer:
    """A copy in which these added tokens are special, or are not."""
    described = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
    for token in described["added_tokens"]:
        if token["content"] in tokens:
            token["special"] = special
    return tokenizers.Tokenizer.from_str(json.dumps(described))
