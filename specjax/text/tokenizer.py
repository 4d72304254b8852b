"""Text and chats to token ids, through a model's own transformers tokenizer."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import tokenizers

from specjax.checkpoint import files, hub, tokenizer_files
from specjax.checkpoint.transformers_import import import_transformers
from specjax.errors import CheckpointError, ConfigError, DrafterError, RequestError, brief
from specjax.text import prompt_length
from specjax.text.detokenizer import Detokenizer
from specjax.text.media_parts import in_parts
from specjax.text.messages import Message, for_template
from specjax.text.special_text import SpecialText, with_reply_tags_as_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# The options of transformers' `apply_chat_template` that shape the text. Its others are not a caller's to set.
_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}
_END_TOKENS = ("eos_token", "eot_token", "eom_token")  # of a sequence, a turn and a message
_TOOL_BREVITY = 4  # a template may list tools in fewer tokens than their JSON has, but not this many times fewer
_PROBE = "Quite so"
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    """The part of a transformers tokenizer that generation needs."""

    def __init__(self, hf_tokenizer: PreTrainedTokenizerFast) -> None:
        self._hf = hf_tokenizer
        self._backend = with_reply_tags_as_text(hf_tokenizer.backend_tokenizer)
        self._special_text = SpecialText(self._backend, str(hf_tokenizer.chat_template))

    @classmethod
    def from_folder(cls, folder: str | Path) -> Tokenizer | None:
        """Load a checkpoint's tokenizer, or return None if it has none. Code in the folder is never run."""
        folder = Path(folder)
        if not any((folder / name).exists() for name in files.TOKEN_TABLES) or tokenizer_files.is_only_code(folder):
            return None
        with tokenizer_files.tidied(folder) as stand_in:
            try:
                return cls(_with_processor_template(_load(stand_in), stand_in))
            except Exception as error:  # tokenizers reports a damaged file with a bare Exception
                tokenizer_files.name_the_damage(folder)
                cause = brief(str(error).replace(str(stand_in), str(folder)), 400)
                raise CheckpointError(f"Cannot load the tokenizer in {folder}: {cause}") from error

    @classmethod
    def of(cls, source: str | Path | PreTrainedTokenizerFast | Tokenizer) -> Tokenizer:
        """The tokenizer in a folder or under a hub id, or a transformers tokenizer that is loaded already."""
        if isinstance(source, Tokenizer):
            return source
        if isinstance(source, str | Path):
            from specjax.checkpoint.folder import local_folder  # it imports JAX, which the server's readers do without

            if (found := cls.from_folder(local_folder(source) or hub.fetch_tokenizer(str(source)))) is None:
                raise files.no_tokenizer_error(source)
            return found
        if not hasattr(source, "backend_tokenizer"):
            raise ConfigError(f"tokenizer must be a folder, a hub id or a transformers tokenizer, not {source!r:.60}")
        return cls(source)

    def with_chat_template(self, template: str) -> Tokenizer:
        """A copy that has this template in place of its own."""
        hf_tokenizer = copy.copy(self._hf)
        hf_tokenizer.chat_template = template
        try:
            hf_tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {brief(error)}"
            ) from error
        except (jinja2.TemplateError, TypeError, ValueError):
            pass  # it may want other inputs
        return Tokenizer(hf_tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._hf,)

    @property
    def eos_token_id(self) -> int | None:
        return self._hf.eos_token_id

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens that its settings name as ends."""
        named = (getattr(self._hf, name, None) for name in _END_TOKENS)
        ids = (self.backend.token_to_id(str(token)) for token in named if token)
        return [token_id for token_id in ids if token_id is not None]

    @property
    def backend(self) -> tokenizers.Tokenizer:
        if self._backend.truncation or self._backend.padding:  # transformers leaves its last call's settings there
            self._backend.no_truncation()
            self._backend.no_padding()
        return self._backend

    @property
    def chat_template(self) -> str | None:
        """The template's source. Of several, it is the one for conversations with tools."""
        templates = self._hf.chat_template
        return templates.get("tool_use", templates.get("default")) if isinstance(templates, dict) else templates or None

    @property
    def response_template(self) -> dict[str, Any] | None:
        """How transformers is to parse a reply, if the checkpoint says."""
        return getattr(self._hf, "response_template", None)

    def is_marker(self, token_id: int) -> bool:
        """Whether a token frames messages, and is not part of any."""
        return token_id in self._special_text.marker_ids

    def token_bytes(self, token_id: int) -> bytes:
        """What a token stands for, which may be part of a character. An id past the table's end stands for nothing."""
        token = self.backend.id_to_token(token_id) or ""
        if token_id in self._added_ids:
            return token.encode()
        if self._byte_of_letter:
            return bytes(self._byte_of_letter[letter] for letter in token)
        byte = _FALLBACK_BYTE.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

    def token_table(self) -> dict[str, int]:
        """The id of every token, added ones included."""
        return self._hf.get_vocab()

    def encode(self, text: str, *, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """The ids of a raw prompt, after one BOS if the model expects it. Well past `limit` tokens, it is refused."""
        prompt_length.check_text(self.backend, text, limit)
        ids = _ids(self.backend, text)
        return self._framed(ids) if add_special_tokens else ids

    def encode_as_text(self, text: str, *, limit: int | None = None) -> list[int]:
        """The ids of a part of a message, in which the names of control tokens are just text."""
        if self._special_text.hide(text) == text:
            return self.encode(text, add_special_tokens=False, limit=limit)
        prompt_length.check_text(self._special_text.aliased_tokenizer, text, limit)
        return _ids(self._special_text.aliased_tokenizer, text)

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Where in the text each of `encode`'s tokens starts."""
        encoding = self.backend.encode_batch([text], add_special_tokens=False)[0]
        spans = encoding.offsets
        # A span may leave out the space that starts its token.
        ends = itertools.accumulate((end for _, end in spans), max, initial=0)
        starts = [min(start, end) for (start, _), end in zip(spans, ends, strict=False)]
        before, after = self._frame_for(encoding.ids) if add_special_tokens else ([], [])
        return [0] * len(before) + starts + [len(text)] * len(after)

    def encode_chat(
        self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] | None = None, **template_kwargs: Any
    ) -> list[int]:
        """The ids of a conversation in the model's chat template, up to where the assistant's reply starts.

        Messages and tools are as in OpenAI's API. Only the template writes control tokens: in any of its inputs, their
        text stays text.
        """
        return self.chat_ids(messages, tools, template_kwargs)

    def chat_ids(
        self,
        messages: Sequence[Message],
        tools: Any,
        template_kwargs: Mapping[str, Any],
        *,
        add_special_tokens: bool = False,  # a template writes its own BOS
        limit: int | None = None,
    ) -> list[int]:
        """As `encode_chat`. Well past `limit` tokens it is refused, by the cheapest check that can tell."""
        if isinstance(messages, list | tuple):
            prompt_length.check_count(len(messages), "messages", limit)
        try:
            ids = self._templated(for_template(messages), tools, template_kwargs, limit)
        except RecursionError:
            raise RequestError("The messages, tools or template arguments are nested too deeply.") from None
        return self._framed(ids) if add_special_tokens else ids

    def detokenizer(self, prompt_ids: Sequence[int], *, skip_special: bool = True) -> Detokenizer:
        """A decoder for the tokens that follow this prompt."""
        return Detokenizer(self.backend, prompt_ids, skip_special=skip_special)

    def _templated(
        self, messages: list[dict[str, Any]], tools: Any, kwargs: Mapping[str, Any], limit: int | None
    ) -> list[int]:
        self._check_tools(tools, limit)
        # Only its output tells how long a chat is, as a template may leave out earlier reasoning.
        text = self._render(messages, tools, kwargs)
        prompt_length.check_text(self.backend, text, limit)
        special = self._special_text
        hidden = [special.hide_in_message(message) for message in messages], special.hide(tools), special.hide(kwargs)
        if hidden == (messages, tools, kwargs):
            return _ids(self.backend, text)
        text = special.with_aliases(self._render(*hidden))
        prompt_length.check_text(special.aliased_tokenizer, text, limit)
        return special.original_ids(_ids(special.aliased_tokenizer, text))

    def _framed(self, ids: list[int]) -> list[int]:
        before, after = self._frame_for(ids)
        return [*before, *ids, *after]

    def _frame_for(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a prompt, less a BOS that these ids have already."""
        sample = self.backend.encode("a")
        start = len(list(itertools.takewhile(bool, sample.special_tokens_mask)))
        before = sample.ids[:start]
        after = list(itertools.compress(sample.ids[start:], sample.special_tokens_mask[start:]))
        return [] if ids[:start] == before else before, after

    def _check_tools(self, tools: Any, limit: int | None) -> None:
        if tools and limit is not None:
            text = json.dumps(tools, ensure_ascii=False, skipkeys=True, default=str)
            if prompt_length.exceeds(self.backend, text, _TOOL_BREVITY * limit):
                raise prompt_length.TooLongError(f"{len(text)} characters of tools", limit)

    def _render(self, messages: list[dict[str, Any]], tools: Any, kwargs: Mapping[str, Any]) -> str:
        template = self.chat_template
        if template is None:
            raise RequestError("This model has no chat template. Give it plain text, with --raw or LLM.generate.")
        if tools and "tools" not in template:
            raise RequestError("This model's chat template has no place for tools.")
        if "tool_calls" not in template and any("tool_calls" in message for message in messages):
            raise RequestError("This model's chat template has no place for a message's tool_calls.")
        options = inspect.signature(self._hf.apply_chat_template).parameters.keys() - _TEMPLATE_OPTIONS
        if reserved := sorted(options & kwargs.keys()):
            raise RequestError(f"{reserved[0]!r} is not an argument that a chat template can be given.")
        inputs = {"add_generation_prompt": not kwargs.get("continue_final_message"), **kwargs, "tools": tools or None}
        messages = [in_parts(message, always=self._reads_only_parts) for message in messages]
        try:
            return str(self._hf.apply_chat_template(messages, tokenize=False, **inputs))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The model's chat template failed on these messages: {brief(error, 400)}") from error

    @functools.cached_property
    def _reads_only_parts(self) -> bool:
        """The template of a model that reads images may pass over content that is a string."""

        def shows(content: Any) -> bool:
            try:
                return _PROBE in self._hf.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
            except (jinja2.TemplateError, TypeError, ValueError):
                return False

        return not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])

    @functools.cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self.backend.get_added_tokens_decoder())

    @functools.cached_property
    def _byte_of_letter(self) -> dict[str, int]:
        """A byte-level table writes printable bytes as themselves, and the others as U+0100 and on. Else empty."""
        if "ByteLevel" not in repr(self.backend.decoder):
            return {}
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        return dict(zip(letters, sorted(range(256), key=lambda byte: chr(byte) not in letters), strict=True))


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


def _ids(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    # This call lets other threads run, and leaves no offsets to be freed under the GIL.
    return tokenizer.encode_batch_fast([_checked(text)], add_special_tokens=False)[0].ids


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The prompt holds a lone surrogate, U+{ord(text[error.start]):04X}, which is not text. "
            "Check that it was saved and read as UTF-8."
        ) from error
    return text


def _with_processor_template(tokenizer: PreTrainedTokenizerFast, folder: Path) -> PreTrainedTokenizerFast:
    """A multimodal model may keep its template in a file that only transformers' processors read."""
    path = folder / "chat_template.json"
    if path.exists() and not (folder / "chat_template.jinja").exists():
        tokenizer.chat_template = files.read_json(path).get("chat_template") or tokenizer.chat_template
    return tokenizer


def _load(folder: Path) -> PreTrainedTokenizerFast:
    """A named class keeps only the table of tokenizer.json, and splits text in its own way, which may be another."""
    transformers = import_transformers()
    if tokenizer_files.needs_its_class(folder):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer_files.names_code(folder):
        transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)  # refuses, if that code is needed
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
