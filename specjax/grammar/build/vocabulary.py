"""The bytes that each token adds to a text."""

import re
from collections.abc import Sequence

import numpy as np
import tokenizers
from jaxtyping import Int

# UTF-8 never has this byte. It stands for the tokens that give no text, and only a model's thoughts can hold it.
NO_TEXT = b"\xff"

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    """Special tokens, EOS ids and ids past the tokenizer's table give no text."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int, eos_ids: Sequence[int]) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.eos_ids = list(eos_ids)
        pieces = [piece or NO_TEXT for piece in _pieces(tokenizer, size)]
        for token in eos_ids:
            pieces[token] = NO_TEXT
        # Where a piece is spelled twice, the byte fallback comes first in the table and is the one not to use.
        self._ids = {piece: token for token, piece in enumerate(pieces)}
        used = set(b"".join(pieces))
        self.alphabet = sum(1 << byte for byte in used)
        # If so, whatever can be written in bytes can be written in tokens.
        self.has_single_bytes = all(bytes([byte]) in self._ids for byte in used)
        self.levels, self.nodes = _trie(pieces)

    def first_token(self, text: bytes) -> int:
        """The longest token that `text` begins with, which is most often the one that a model writes, or -1."""
        for end in range(len(text), 0, -1):
            if text[:end] in self._ids:
                return self._ids[text[:end]]
        return -1


def _trie(pieces: list[bytes]) -> tuple[list[tuple[Int[np.ndarray, " n"], ...]], Int[np.ndarray, " V"]]:
    """For each depth, its nodes' parents within the depth above and their bytes; and each token's node among all."""
    lengths = np.array([len(piece) for piece in pieces])
    starts = np.cumsum(lengths) - lengths
    joined = np.frombuffer(b"".join(pieces), np.uint8)
    levels: list[tuple[np.ndarray, ...]] = []
    nodes = np.zeros(len(pieces), np.int64)
    tokens = np.arange(len(pieces))
    places = np.zeros(len(pieces), np.int64)
    count = 0
    while tokens.size:
        pairs, places = np.unique(places * 256 + joined[starts[tokens] + len(levels)], return_inverse=True)
        levels.append(np.divmod(pairs, 256))
        nodes[tokens] = count + places
        count += len(pairs)
        longer = lengths[tokens] > len(levels)
        tokens = tokens[longer]
        places = places[longer]
    return levels, nodes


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
