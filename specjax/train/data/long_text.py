"""Tokenizing a text of any size. Given it whole, a tokenizer takes a hundred times that size in memory."""

import numpy as np
from jaxtyping import Int

from specjax.text.tokenizer import Tokenizer

_CHUNK, _CONTEXT = 2**16, 2**8  # characters
_TRIES = 64


def encode_long(tokenizer: Tokenizer, text: str) -> Int[np.ndarray, " T"]:
    """The ids of `tokenizer.encode`, a chunk at a time."""
    if len(text) <= _CHUNK:
        return np.array(tokenizer.encode(text), np.int32)

    def plain(start: int, end: int) -> list[int]:
        return tokenizer.encode(text[start:end], add_special_tokens=False)

    def is_between_tokens(cut: int) -> bool:
        before = plain(cut - _CONTEXT, cut)
        return plain(cut - _CONTEXT, cut + _CONTEXT)[: len(before)] == before

    opening, closing = _frame(tokenizer, text[:_CONTEXT])
    chunks = [np.array(opening, np.int32)]
    start = 0
    while start < len(text):
        end = start + _CHUNK
        if end < len(text):
            end = next(filter(is_between_tokens, range(end, end - _TRIES, -1)), end)
        # A chunk is read after the text before it, or the tokenizer might take it for a start and add a space.
        lead = max(start - _CONTEXT, 0)
        before = plain(lead, start)
        ids = plain(lead, end)
        # Inside one endless word there may be no cut that leaves the tokens before it alone.
        chunks.append(np.array(ids[len(before) :] if ids[: len(before)] == before else plain(start, end), np.int32))
        start = end
    return np.concatenate([*chunks, np.array(closing, np.int32)])


def _frame(tokenizer: Tokenizer, start: str) -> tuple[list[int], list[int]]:
    """The special tokens that go before and after a text that starts so."""
    framed = tokenizer.encode(start)
    plain = tokenizer.encode(start, add_special_tokens=False)
    at = next(at for at in range(len(framed) + 1) if framed[at : at + len(plain)] == plain)
    return framed[:at], framed[at + len(plain) :]
