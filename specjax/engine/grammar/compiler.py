"""Grammars in, cached automata out."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from specjax.engine.grammar.automaton import Automaton, check_length
from specjax.engine.grammar.patterns import either, escape
from specjax.engine.grammar.schema import schema_text
from specjax.engine.grammar.worker import Kind, Worker
from specjax.errors import RequestError

CACHE_ENTRIES = 256
CACHE_BYTES = 2**28


class GrammarCompiler:
    """Compiles grammars for one model. Any thread may call; a grammar that is not cached waits its turn."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._eos_ids = [int(token) for token in eos_ids if 0 <= token < vocab_size]
        self._worker = Worker(tokenizer, vocab_size, self._eos_ids)
        self._worker_lock = threading.Lock()
        self._cache: OrderedDict[bytes, Automaton] = OrderedDict()
        self._cache_lock = threading.Lock()

    def json_schema(self, schema: Mapping[str, Any] | str) -> Automaton:
        return self._compile("schema", schema_text(schema))

    def regex(self, pattern: str) -> Automaton:
        """The whole text must match `pattern`, which is in Python's syntax."""
        if not isinstance(pattern, str):
            raise RequestError(f"regex must be a string, not {type(pattern).__name__}.")
        check_length(pattern, "its regex")
        return self._compile("regex", pattern)

    def choice(self, options: Sequence[str]) -> Automaton:
        is_list = isinstance(options, Sequence) and not isinstance(options, str)
        if not is_list or not options or not all(isinstance(option, str) for option in options):
            raise RequestError("choice must be a list of at least one string.")
        return self.regex(either(map(escape, options)))

    def _compile(self, kind: Kind, text: str) -> Automaton:
        if not self._eos_ids:
            raise RequestError("A grammar needs an EOS token to end on, and the model has none.")
        key = hashlib.sha256(f"{kind} {text}".encode(errors="surrogatepass")).digest()
        if automaton := self._cached(key):
            return automaton
        with self._worker_lock:
            # Another thread may have compiled it during the wait.
            return self._cached(key) or self._store(key, self._worker.compile(kind, text))

    def _cached(self, key: bytes) -> Automaton | None:
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _store(self, key: bytes, automaton: Automaton) -> Automaton:
        with self._cache_lock:
            self._cache[key] = automaton
            while len(self._cache) > CACHE_ENTRIES or sum(kept.nbytes for kept in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        return automaton
