"""Grammars in, cached automata out."""

import functools
import hashlib
import json
import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Bool

from specjax.errors import RequestError
from specjax.grammar.automaton import Automaton
from specjax.grammar.formats import format_text
from specjax.grammar.job import Job
from specjax.grammar.narrow import narrowed, usable_classes
from specjax.grammar.worker import CompilerProcess

CACHE_ENTRIES = 256
CACHE_BYTES = 2**28
_NARROWED_ENTRIES = 4  # so that the prompts of one call share theirs

type _Key = tuple[bytes, bytes]  # digests of a grammar and of a scope


class GrammarCompiler:
    """Compiles grammars for one model. Any thread may call; a grammar that is not cached waits its turn.

    Each `scope` pays for its own compiling, so that the time tells nobody what others have asked for.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._eos_ids = [int(token) for token in eos_ids if 0 <= token < vocab_size]
        self._worker = CompilerProcess(tokenizer, vocab_size, self._eos_ids)
        self._worker_lock = threading.Lock()
        self._cache: OrderedDict[_Key, Automaton] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._narrowed = functools.lru_cache(_NARROWED_ENTRIES)(lambda scope, *arguments: narrowed(*arguments))

    def grammar(self, kind: str, value: Any, scope: str | None = None) -> Automaton:
        """`kind` is the name of a field of `SamplingParams`."""
        return self.compile(Job(format_text(kind, value)), scope)

    def compile(self, job: Job, scope: str | None = None) -> Automaton:
        if not self._eos_ids:
            raise RequestError("A grammar needs an EOS token to end on, and the model has none.")
        key = _digest(json.dumps(job)), _digest(scope or "")
        if automaton := self._cached(key):
            return automaton
        with self._worker_lock:
            # Another thread may have compiled it during the wait.
            if automaton := self._cached(key):
                return automaton
            automaton = self._store(key, self._worker.compile(job))
        for warning in automaton.warnings:
            logging.getLogger("specjax").warning("A grammar is narrowed: %s.", warning)
        return automaton

    def narrowed(
        self,
        job: Job,
        usable: Bool[np.ndarray, " V"],
        early: Bool[np.ndarray, " V"],
        min_tokens: int,
        room: int,
        scope: str | None = None,
    ) -> Automaton | None:
        """See `narrow.narrowed`. These masks are of tokens."""
        automaton = self.compile(job, scope)
        if not min_tokens and automaton.single_bytes:
            is_usable = usable_classes(automaton, usable)
            if all(is_usable[each] for each in automaton.single_bytes):
                return automaton
        if len(automaton.actions):
            try:
                automaton = self.compile(job._replace(stack=False), scope)
            except RequestError as error:
                raise RequestError(f"With min_tokens or a ban on tokens, a grammar has no stack. {error}") from None
        room = min(room, min_tokens + len(automaton.states) + 1)  # a path that is any longer can go on for ever
        classes = usable_classes(automaton, usable), usable_classes(automaton, early)
        return self._narrowed(scope, automaton, *classes, min_tokens, room)

    def _cached(self, key: _Key) -> Automaton | None:
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _store(self, key: _Key, automaton: Automaton) -> Automaton:
        """Scopes share one object for one grammar, and so one place on the device."""
        with self._cache_lock:
            automaton = next((kept for (grammar, _), kept in self._cache.items() if grammar == key[0]), automaton)
            self._cache[key] = automaton
            while (
                len(self._cache) > CACHE_ENTRIES or sum(kept.nbytes for kept in {*self._cache.values()}) > CACHE_BYTES
            ):
                self._cache.popitem(last=False)
        return automaton


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
