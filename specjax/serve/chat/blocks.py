"""A reply in blocks, each of reasoning, of text or of one call, with events as they open, grow and close."""

from __future__ import annotations

import abc
import dataclasses
from typing import TYPE_CHECKING

from specjax.serve.chat.conversation import ChatExchange
from specjax.serve.exchange import new_id
from specjax.serve.json_object import Json
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.served import Served
from specjax.text.parsers.pieces import Kind
from specjax.text.parsers.reply import ReplyParser

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta


@dataclasses.dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # of a call's tool
    key: str = dataclasses.field(default_factory=lambda: new_id(""))  # for its ids
    parts: list[str] = dataclasses.field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlocksExchange(ChatExchange):
    opens_before_failing = True

    def __init__(self, body: ChatRequest, served: Served) -> None:
        super().__init__(body, served)
        self._blocks: list[Block] = []
        self._reply: ReplyParser | None = None

    def events(self, index: int, delta: Delta) -> list[Json]:
        return self._read(delta.text or "", last=delta.result is not None)

    def whole(self) -> Json:
        self._read(self.results[0].text or "", last=True)
        return self._finished()

    def _read(self, text: str, *, last: bool) -> list[Json]:
        self._reply = self._reply or self._parser()
        blocks = self._blocks
        events = []
        for kind, piece in self._reply.push(text, last=last):
            if kind == "reasoning" and not self._shows_reasoning:
                continue
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                events += self._closed(blocks[-1]) if blocks else []
                blocks.append(Block(len(blocks), kind, piece if kind == "call" else ""))
                events += self._opened(blocks[-1])
            if kind != "call":
                blocks[-1].parts.append(piece)
                events += self._grown(blocks[-1], piece)
        if last and blocks:
            blocks[-1].is_cut_short = self.results[0].finish_reason != "stop"
            events += self._closed(blocks[-1])
        return events

    def _event_name(self, event: Json) -> str:
        return f"event: {event['type']}\n"

    @abc.abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]: ...

    @abc.abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _finished(self) -> Json:
        """The whole reply."""
