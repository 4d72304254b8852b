"""Log-probabilities in the shapes of OpenAI's two endpoints, and of vLLM's `prompt_logprobs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specjax.engine.requests.results import TokenLogprob
    from specjax.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def for_chat(entries: Sequence[TokenLogprob], tokenizer: Tokenizer) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token_id)
        return {"token": _name(data), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    content = [
        describe(entry.token_id, entry.logprob) | {"top_logprobs": [describe(*pair) for pair in entry.top.items()]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


def for_completion(
    token_ids: Sequence[int], entries: Sequence[TokenLogprob | None], offsets: list[int], tokenizer: Tokenizer
) -> dict[str, Any]:
    def top(entry: TokenLogprob) -> dict[str, float]:
        return {_name(tokenizer.token_bytes(token_id)): logprob for token_id, logprob in _with_chosen(entry).items()}

    return {
        "tokens": [_name(tokenizer.token_bytes(token_id)) for token_id in token_ids],
        "token_logprobs": [entry and max(entry.logprob, _IMPOSSIBLE) for entry in entries],
        "top_logprobs": [entry and top(entry) for entry in entries],
        "text_offset": offsets,
    }


def for_prompt(entries: Sequence[TokenLogprob | None], tokenizer: Tokenizer) -> list[dict[int, Any] | None]:
    def describe(entry: TokenLogprob) -> dict[int, Any]:
        return {
            token_id: {
                "logprob": logprob,
                "rank": rank if token_id in entry.top else None,
                "decoded_token": _name(tokenizer.token_bytes(token_id)),
            }
            for rank, (token_id, logprob) in enumerate(_with_chosen(entry).items(), 1)
        }

    return [describe(entry) if entry else None for entry in entries]


def _with_chosen(entry: TokenLogprob) -> dict[int, float]:
    return {i: max(logprob, _IMPOSSIBLE) for i, logprob in {**entry.top, entry.token_id: entry.logprob}.items()}


def _name(data: bytes) -> str:
    """Parts of characters are written as OpenAI writes them, so that each has a name of its own."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
