"""The bytes that each token adds to a text."""

import re
from collections.abc import Sequence

import numpy as np
import tokenizers

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    """Special tokens, EOS ids and ids past the tokenizer's table have no bytes, and a grammar never takes them."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int, eos_ids: Sequence[int]) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.eos_ids = list(eos_ids)
        self._tokenizer = tokenizer
        self._pieces = _pieces(tokenizer, size)
        for token in eos_ids:
            self._pieces[token] = b""
        # Where a piece is spelled twice, the byte fallback comes first in the table and is the one not to use.
        self._ids = {piece: token for token, piece in enumerate(self._pieces) if piece}
        self._adds_space = not self._first_piece("a").startswith(b"a")

        self.lengths = np.array([len(piece) for piece in self._pieces])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.bytes = np.frombuffer(b"".join(self._pieces), np.uint8)

    def first_token(self, text: bytes) -> int:
        """The token with which a model would most likely begin `text` in the middle of its output, or -1."""
        piece = b"" if self._adds_space else self._first_piece(text.decode(errors="ignore"))
        if piece and text.startswith(piece):
            return self._ids[piece]
        return next((self._ids[text[:end]] for end in range(len(text), 0, -1) if text[:end] in self._ids), -1)

    def _first_piece(self, text: str) -> bytes:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return self._pieces[ids[0]] if ids and ids[0] < len(self._pieces) else b""


def _pieces(tokenizer: tokenizers.Tokenizer, size: int) -> list[bytes]:
    # As in Detokenizer, a letter goes first, or SentencePiece would drop a token's leading space.
    letter = tokenizer.encode("a", add_special_tokens=False).ids
    skip = len(tokenizer.decode(letter))
    texts = [text[skip:] for text in tokenizer.decode_batch([[*letter, token] for token in range(size)])]
    return [
        _partial_piece(tokenizer.id_to_token(token) or "", text) if "\ufffd" in text else text.encode()
        for token, text in enumerate(texts)
    ]


def _partial_piece(name: str, text: str) -> bytes:
    """Decoding loses the bytes of an incomplete character, so they are read from the token's name."""
    if byte := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(byte[1])
    return bytes(_BYTE_OF[character] for character in name) if set(name) <= _BYTE_OF.keys() else text.encode()
