"""`/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

import json
from typing import Any

import pydantic_core

from specjax.serve.anthropic.request import CountRequest, MessagesRequest
from specjax.serve.chat.blocks import Block, BlocksExchange
from specjax.serve.errors import ApiError
from specjax.serve.json_object import Json
from specjax.serve.served import Served
from specjax.serve.tokens import chat_tokens

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlocksExchange):
    id_prefix = "msg_"

    def __init__(self, value: Any, served: Served) -> None:
        super().__init__(MessagesRequest.read(value).as_chat(served), served)

    def first_events(self) -> list[Json]:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def last_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _grown(self, block: Block, text: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}]

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _finished(self) -> Json:
        return self._message([_content(block) for block in self._blocks]) | self._ending() | {"usage": self._usage()}

    def _message(self, content: list[Json]) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "model": self._model, "content": content}

    def _ending(self) -> Json:
        result = self.results[0]
        stop = result.stop_reason if isinstance(result.stop_reason, str) else None
        if result.finish_reason != "stop":
            is_full = len(result.token_ids) < (self.params.max_tokens or 0)
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif stop is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Here the tokens that were cached are no part of `input_tokens`."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens()},
        }


def count_tokens(value: Any, served: Served) -> Json:
    return {"input_tokens": len(chat_tokens(CountRequest.read(value).as_chat(served), served))}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """As much of them as is JSON, since this API has no place for arguments that are cut short or broken."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # finds a number that is too large
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
