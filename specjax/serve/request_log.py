"""One line for each request. It has ids, counts and times, and nothing that a client or the model wrote."""

from __future__ import annotations

import logging
import re
import time
from typing import TYPE_CHECKING

from aiohttp import web

from specjax.serve.exchange import Exchange, new_id

if TYPE_CHECKING:
    from specjax.engine.requests.results import Result

LOGGER = logging.getLogger("specjax.requests")

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class RequestRecord:
    def __init__(self, request: web.Request) -> None:
        given = request.headers.get("X-Request-Id", "")
        self.id = given if _USABLE_ID.fullmatch(given) else new_id("req_")
        resource = request.match_info.route.resource
        self._route = resource.canonical if resource else "unknown"
        self._began = time.monotonic()
        self._first_token: float | None = None
        self.exchange: Exchange | None = None

    def note_tokens(self) -> None:
        self._first_token = self._first_token or time.monotonic()

    def line(self, status: int) -> str:
        fields: dict[str, object] = {"id": self.id, "route": self._route, "status": status}
        if exchange := self.exchange:
            fields["reply"] = exchange.id
            fields["prompt_tokens"] = exchange.prompt_tokens
            fields["cached_tokens"] = exchange.cached_tokens
            fields["completion_tokens"] = exchange.completion_tokens
            fields |= _outcome(list(exchange.results.values()))
        if self._first_token:
            fields["first_token_ms"] = f"{(self._first_token - self._began) * 1000:.1f}"
        fields["total_ms"] = f"{(time.monotonic() - self._began) * 1000:.1f}"
        return " ".join(["request", *(f"{name}={value}" for name, value in fields.items())])


def _outcome(results: list[Result]) -> dict[str, object]:
    """Of the samples that have ended."""
    rounds = sum(result.stats.rounds for result in results)
    drafted = sum(result.stats.drafted for result in results)
    fields: dict[str, object] = {}
    if results:
        fields["finish"] = ",".join(sorted({result.finish_reason for result in results}))
    if rounds:
        fields["tokens_per_round"] = f"{sum(len(result.token_ids) for result in results) / rounds:.2f}"
    if drafted:
        fields["drafted"] = drafted
        fields["acceptance"] = f"{sum(result.stats.accepted for result in results) / drafted:.2f}"
    return fields
