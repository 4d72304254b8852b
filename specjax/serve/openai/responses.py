"""`/v1/responses`. Nothing is stored, so a client sends the whole conversation each time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from specjax.serve.chat.blocks import Block, BlocksExchange
from specjax.serve.errors import ApiError
from specjax.serve.json_object import Json
from specjax.serve.openai.responses_request import ResponsesRequest
from specjax.serve.served import Served

_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}


class Responses(BlocksExchange):
    id_prefix = "resp_"

    def __init__(self, value: Any, served: Served) -> None:
        body = ResponsesRequest.read(value)
        super().__init__(body.as_chat(served), served)
        self._echo = body.echo() | {"temperature": self.params.temperature, "top_p": self.params.top_p}
        self._sent = 0

    def first_events(self) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]

    def last_events(self) -> list[Json]:
        response = self._finished()
        return [{"type": f"response.{response['status']}", "response": response}]

    def failure_events(self, error: ApiError) -> list[Json]:
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return [{"type": "response.failed", "response": response}]

    def encoded(self, events: Iterable[Json]) -> bytes:
        numbered = [event | {"sequence_number": number} for number, event in enumerate(events, self._sent)]
        self._sent += len(numbered)
        return super().encoded(numbered)

    def _opened(self, block: Block) -> list[Json]:
        item = _item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [_item_event("added", block, item)]
        part = {"type": "response.content_part.added", **_place(block), "part": _part(block)}
        return [_item_event("added", block, item | {"content": []}), part]

    def _grown(self, block: Block, text: str) -> list[Json]:
        return [_text_event("delta", block) | {"delta": text}]

    def _closed(self, block: Block) -> list[Json]:
        done = _text_event("done", block)
        item = _item_event("done", block, _item(block))
        if block.kind == "call":
            return [done | {"name": block.name, "arguments": block.text}, item]
        part = {"type": "response.content_part.done", **_place(block), "part": _part(block)}
        return [done | {"text": block.text}, part, item]

    def _finished(self) -> Json:
        is_whole = self.results[0].finish_reason == "stop"
        return self._response("completed" if is_whole else "incomplete") | {
            "output": [_item(block) for block in self._blocks],
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": self.prompt_tokens + self.completion_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self._created, "model": self._model}
        empty: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return {**head, "status": status, **empty, **self._echo}


def _item(block: Block) -> Json:
    item = {"id": _ID_PREFIXES[block.kind] + block.key, "status": "incomplete" if block.is_cut_short else "completed"}
    if block.kind == "call":
        call = {"call_id": f"call_{block.key}", "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
    return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item_event(stage: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}


def _text_event(stage: str, block: Block) -> Json:
    event = {"type": f"{_EVENT_STEMS[block.kind]}.{stage}", **_place(block)}
    return event | {"logprobs": []} if block.kind == "content" else event


def _place(block: Block) -> Json:
    place = {"item_id": _ID_PREFIXES[block.kind] + block.key, "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}
