"""Refuses a prompt that is too long, at the cost of reading as much of it as would fit."""

import tokenizers

from specjax.errors import RequestError

_PIECE = 2**14  # characters
_CUT_TOKENS = 64  # a cut may split a word, or a control token's alias, into more tokens than the whole would have


class TooLongError(RequestError):
    """`size` has its unit, as in "200 tokens"."""

    def __init__(self, size: str, limit: int) -> None:
        super().__init__(size, limit)
        self.size = size
        self.limit = limit

    def __str__(self) -> str:
        return f"The prompt has {self.size}, and the context holds {self.limit} tokens; shorten it"


def exceeds(tokenizer: tokenizers.Tokenizer, text: str, tokens: int) -> bool:
    """Whether a long text surely has more tokens than this. It is read a piece at a time, and only until that is sure.

    A text that is short, or near the limit, passes: encoding it costs no more than encoding one that fits.
    """
    if len(text) <= max(_PIECE, tokens):
        return False
    count = 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE].encode(errors="replace").decode()
        size = len(tokenizer.encode_batch_fast([piece], add_special_tokens=False)[0])
        count += max(size - _CUT_TOKENS, size // 2)
        if count > tokens:
            return True
    return False


def check_text(tokenizer: tokenizers.Tokenizer, text: str, limit: int | None) -> None:
    if limit is not None and exceeds(tokenizer, text, limit):
        raise TooLongError(f"{len(text)} characters", limit)


def check_count(count: int, things: str, limit: int | None) -> None:
    """For things that take a token or more each."""
    if limit is not None and count > limit:
        raise TooLongError(f"{count} {things}", limit)
