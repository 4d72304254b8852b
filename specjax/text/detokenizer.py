"""Token ids to text, a piece at a time."""

import copy
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Decodes the tokens that follow a prompt, and holds back a character until all its bytes have come.

    The pieces join to the same text however the ids are split between calls. Ids past the end of the table give no
    text, nor by default do special tokens, and bytes that are not UTF-8 give U+FFFD.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, prompt_ids: Sequence[int], *, skip_special: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        # SentencePiece drops the space that starts a text, so a continuation needs some text before it. A letter
        # stands in for the prompt, which DecodeStream would repeat in its output if it ended in U+FFFD.
        self._letter = tokenizer.encode("a", add_special_tokens=False).ids
        self._context = self._letter if self._decode(prompt_ids) else []
        self._stream = self._new_stream()
        self._held: list[int] = []

    def __deepcopy__(self, memo: object) -> "Detokenizer":
        """One that goes on from here by itself, with the same tokenizer."""
        other = copy.copy(self)
        other._stream = self._new_stream()
        other._held = []
        other.push(self._held)
        return other

    def push(self, ids: Iterable[int]) -> str:
        """The text that these ids complete."""
        return "".join(self._step(int(token_id)) for token_id in ids)

    def flush(self) -> str:
        """The text still held back, for when no more ids will come."""
        text = self._decode(self._context + self._held).removeprefix(self._decode(self._context))
        self._stream, self._held = self._new_stream(), []
        return text

    def special_name(self, token_id: int) -> str:
        """How a special token is written. For any other it is empty."""
        is_skipped = self._decode([token_id]) != self._tokenizer.decode([token_id], skip_special_tokens=False)
        return str(self._tokenizer.id_to_token(token_id)) if is_skipped else ""

    def _step(self, token_id: int) -> str:
        self._held.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:
            # One bad byte makes byte fallback rewrite the whole run of bytes, with those that are already out.
            # DecodeStream then raises a bare Exception and cannot go on.
            return self.flush()
        if text is None:
            return ""
        self._context, self._held = self._letter, []
        return text

    def _new_stream(self) -> DecodeStream:
        return DecodeStream(ids=self._context, skip_special_tokens=self._skip_special)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=self._skip_special)
