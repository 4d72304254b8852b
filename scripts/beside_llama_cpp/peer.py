"""Greedy decoding in llama.cpp, through its C interface, plain or with a chain of drafts.

Its server's loop for a draft model is not in the Python package, so `draft` has that rule, with the same two settings.
"""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from jaxtyping import Float
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

type Drafter = Callable[[list[int]], list[int]]

# The most drafts, and the probability below which a chain stops: llama.cpp's defaults, and those that it had before.
DRAFT_SETTINGS = ((3, 0.0), (16, 0.75))


class Peer:
    def __init__(self, path: Path, threads: int, length: int) -> None:
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(length, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._cached: list[int] = []

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def forget(self) -> None:
        self._cached = []

    def logits(self, ids: Sequence[int], count: int = 1) -> Float[np.ndarray, "count V"]:
        """After each of the last `count` ids. Only what is not in the cache is run."""
        pairs = enumerate(zip(self._cached, ids[:-count], strict=False))
        kept = next((index for index, (old, new) in pairs if old != new), min(len(self._cached), len(ids) - count))
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, kept, -1)
        batch = self._batch
        batch.n_tokens = len(ids) - kept
        for index, position in enumerate(range(kept, len(ids))):
            batch.token[index] = ids[position]
            batch.pos[index] = position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = 0
            batch.logits[index] = position >= len(ids) - count
        if status := llama_cpp.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        self._cached = list(ids)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (count, self._vocab_size))

    def generate(
        self, prompt: list[int], most: int, stops: Collection[int] = (), drafter: Drafter | None = None
    ) -> list[int]:
        self.forget()
        answer: list[int] = []
        while True:
            drafts = drafter(prompt + answer)[: most - len(answer) - 1] if drafter and answer else []
            tokens = self.logits(prompt + answer + drafts, len(drafts) + 1).argmax(axis=1).tolist()
            for token, draft in zip(tokens, [*drafts, None], strict=True):
                answer.append(token)
                if token in stops or len(answer) == most:
                    return answer
                if token != draft:
                    break

    def draft(self, most: int, least: float, ids: list[int]) -> list[int]:
        drafts: list[int] = []
        while len(drafts) < most:
            [logits] = self.logits(ids + drafts)
            drafts.append(int(logits.argmax()))
            if 1 / np.exp(logits - logits.max()).sum() < least:
                break
        return drafts


def prompt_lookup(drafts: int) -> Drafter:
    """The package's own."""
    lookup = LlamaPromptLookupDecoding(num_pred_tokens=drafts)
    return lambda ids: lookup(np.array(ids, np.intc)).tolist()
