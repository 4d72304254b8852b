"""From a prompt and its parameters to requests. Whatever cannot be served is refused here, in the caller's thread."""

import functools
import itertools
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from specjax.engine import limits
from specjax.engine.fields import is_integer
from specjax.engine.grammar import Automaton, GrammarCompiler
from specjax.engine.output import Output
from specjax.engine.params import SamplingParams
from specjax.engine.request import Request
from specjax.engine.row import RowFormat
from specjax.engine.text import Text
from specjax.engine.tokenizer import Tokenizer
from specjax.errors import RequestError

type Prompt = str | Sequence[int]


class Intake:
    def __init__(
        self, tokenizer: Tokenizer | None, eos: tuple[int, ...], row: RowFormat, *, prefix_caching: bool
    ) -> None:
        self.prefix_caching, self._tokenizer, self._eos = prefix_caching, tokenizer, eos
        self._vocab_size, self._max_model_len = row.vocab_size, row.max_model_len
        self._has_functions = bool(row.processors or row.criteria)

    def requests(self, prompt: Prompt, params: SamplingParams) -> list[Request]:
        """One for each sample."""
        ids = self.token_ids(prompt)
        self._check(params)
        stop_tokens = (*(() if params.ignore_eos else self._eos), *(params.stop_token_ids or ()))
        shared: dict[str, Any] = {
            "prompt": ids,
            "params": params,
            "seed": secrets.randbits(53)
            if params.seed is None
            else int(params.seed),  # 53 bits survive any JSON reader
            "limit": min(len(ids) + (params.max_tokens or self._max_model_len), self._max_model_len),
            "stop_tokens": stop_tokens,
            "bad_words": self._bad_words(params.bad_words or ()),
            "automaton": self._automaton(params),
            "salt": self._salt(params),
        }
        return [
            Request(index=index, output=Output(params, stop_tokens, self._text(ids, params)), **shared)
            for index in range(params.n)
        ]

    def token_ids(self, prompt: Prompt) -> list[int]:
        ids = self.need_tokenizer("give prompts as ids").encode(prompt) if isinstance(prompt, str) else _as_ids(prompt)
        if not ids:
            raise RequestError("The prompt is empty")
        if len(ids) > self._max_model_len:
            raise RequestError(
                f"The prompt has {len(ids)} tokens, and the context holds {self._max_model_len}; shorten it"
            )
        self._check_ids("the prompt", ids)
        return ids

    def need_tokenizer(self, otherwise: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"This model has no tokenizer. Pass tokenizer= to LLM, or {otherwise}.")
        return self._tokenizer

    def _check(self, params: SamplingParams) -> None:
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_ids(name, getattr(params, name) or ())
        self._check_ids("stop_token_sequences", itertools.chain(*params.stop_token_sequences or ()))
        self._check_ids("top_p_reset_token_id", [params.top_p_reset_token_id or 0])
        if params.stop_strings:
            self.need_tokenizer("use stop_token_ids in place of stop")
        if params.processor_args and not self._has_functions:
            raise RequestError("processor_args are for logits_processors and stopping_criteria, and this LLM has none")

    def _check_ids(self, where: str, ids: Iterable[int]) -> None:
        if (bad := next((token for token in ids if not 0 <= token < self._vocab_size), None)) is not None:
            raise RequestError(
                f"In {where}, the token id {bad} is outside the vocabulary of 0 to {self._vocab_size - 1}"
            )

    def _bad_words(self, words: Sequence[str | Sequence[int]]) -> tuple[tuple[int, ...], ...]:
        found = []
        for word in words:
            if not isinstance(word, str):
                found.append(tuple(word))
                continue
            backend = self.need_tokenizer("give bad_words as ids").backend
            forms = [
                backend.encode(form, add_special_tokens=False).ids for form in (word.lstrip(), " " + word.lstrip())
            ]
            if not word.strip() or max(map(len, forms)) > limits.MAX_SEQUENCE_TOKENS:
                raise RequestError(
                    f"A bad word must be 1 to {limits.MAX_SEQUENCE_TOKENS} tokens of text, not {word!r:.60}"
                )
            found += map(tuple, forms)
        if len(distinct := tuple(dict.fromkeys(found))) > limits.MAX_BAD_WORDS:
            raise RequestError(f"bad_words come to {len(distinct)} forms, and the most is {limits.MAX_BAD_WORDS}")
        self._check_ids("bad_words", itertools.chain(*distinct))
        return distinct

    def _automaton(self, params: SamplingParams) -> Automaton | None:
        kind = params.grammar_kind
        return None if kind is None else getattr(self._grammars, kind)(getattr(params, kind))

    @functools.cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.need_tokenizer("leave out the grammar").backend, self._vocab_size, self._eos)

    def _salt(self, params: SamplingParams) -> bytes | None:
        """With prefix caching off, samples still share their prompt, under a salt that nothing else has."""
        if self.prefix_caching:
            return (params.cache_salt or "").encode(errors="surrogatepass")
        return secrets.token_bytes(16) if params.n > 1 else None

    def _text(self, prompt: list[int], params: SamplingParams) -> Text | None:
        if self._tokenizer is None:
            return None
        detokenizer = self._tokenizer.detokenizer(prompt)
        return Text(detokenizer, params.stop_strings, include_stop=params.include_stop_str_in_output)


def _as_ids(prompt: Any) -> list[int]:
    ids = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
    if not isinstance(ids, list | tuple) or not all(type(token) is int or is_integer(token) for token in ids):
        raise RequestError(f"A prompt is a string or a list of token ids, not {prompt!r:.60}")
    return list(map(int, ids))
