"""The routes, and the guards in front of them."""

from __future__ import annotations

import asyncio
import datetime
import functools
import json
import logging
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from specjax.errors import CheckpointError, ConfigError, GenerationError, RequestError, SpecjaxError
from specjax.serve.access.caller import Caller, check_key
from specjax.serve.access.origins import Origins
from specjax.serve.anthropic.messages import Messages, count_tokens
from specjax.serve.errors import ApiError
from specjax.serve.exchange import Exchange
from specjax.serve.gateway import Gateway, RequestHandle
from specjax.serve.json_object import Json, parse_json, refusal
from specjax.serve.metrics import Monitor, Stopwatch
from specjax.serve.openai.chat import Chat
from specjax.serve.openai.completion import Completion
from specjax.serve.openai.protocol import LoadLoraRequest, LoraRequest
from specjax.serve.openai.responses import Responses
from specjax.serve.openai.transcriptions import Upload, failure_event
from specjax.serve.reader import Read, encoded_answer
from specjax.serve.request_log import LOGGER, RequestRecord
from specjax.serve.served import Served
from specjax.serve.settings import ServerSettings
from specjax.serve.tokens import detokenize, tokenize
from specjax.terminal import printable
from specjax.text.prompt_length import TooLongError

if TYPE_CHECKING:
    from specjax.engine.llm import LLM
    from specjax.engine.requests.results import Delta

_OPEN_PATHS = ("/health", "/metrics")
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CLIENT_LEFT = 499  # nginx's status for it, which only the metrics see
_PIECE = 2**16
_RECORD = web.RequestKey("record", RequestRecord)


class Api:
    """An aiohttp application around an `LLM`. Make it inside the event loop that will run it."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self._settings = settings
        self._served = Served.of(llm, settings)
        self._started = int(time.time())
        self.gateway = Gateway(llm, self._served)
        self._llm = llm
        self._monitor = Monitor(llm, self.gateway)
        self._origins = Origins(settings)
        self.app = web.Application(client_max_size=self._served.max_body_bytes, middlewares=[self._guard])
        self.app.on_response_prepare.append(self._origins.add_headers)
        self.app.on_response_prepare.append(_add_request_id)
        self.app.add_routes(
            [
                web.post("/v1/chat/completions", functools.partial(self._generate, Chat)),
                web.post("/v1/completions", functools.partial(self._generate, Completion)),
                web.post("/v1/responses", functools.partial(self._generate, Responses)),
                web.post("/v1/messages", functools.partial(self._generate, Messages)),
                web.post("/v1/messages/count_tokens", functools.partial(self._query, count_tokens)),
                web.post("/v1/audio/transcriptions", functools.partial(self._transcribe, "transcribe")),
                web.post("/v1/audio/translations", functools.partial(self._transcribe, "translate")),
                web.post("/tokenize", functools.partial(self._query, tokenize)),
                web.post("/detokenize", functools.partial(self._query, detokenize)),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.post("/v1/load_lora_adapter", self._load_lora),
                web.post("/v1/unload_lora_adapter", self._unload_lora),
            ]
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        status = _CLIENT_LEFT
        is_api = request.path not in _OPEN_PATHS
        record = RequestRecord(request)
        request[_RECORD] = record
        try:
            response = await self._answer(request, handler)
            status = response.error.status if isinstance(response, _Stream) and response.error else response.status
        except ConnectionError:
            response = web.Response(status=_CLIENT_LEFT)
        except Exception as cause:
            error = _as_api_error(cause, request)
            status = error.status
            body = error.anthropic_body() if _is_anthropics(request) else error.body()
            response = web.json_response(body, status=status, headers=_ERROR_HEADERS.get(status))
        finally:
            if is_api:
                self._monitor.responses.labels(status).inc()
            if is_api and self._settings.log_requests:
                LOGGER.info(record.line(status))
        return response

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._origins.check(request)
        preflight = self._origins.preflight(request)
        if preflight is not None:
            return preflight
        if request.path not in _OPEN_PATHS:
            check_key(request, self._settings.api_keys)
        return await handler(request)

    async def _generate(self, read: Read[Exchange], request: web.Request) -> web.StreamResponse:
        stopwatch = Stopwatch(self._monitor)
        record = request[_RECORD]
        with self.gateway.admit(self._caller(request)) as handle:
            exchange = await self.gateway.submit(handle, read, await self._read(request))
            record.exchange = exchange
            batches = _batches(handle, exchange, stopwatch, record)
            if exchange.stream:
                return await self._stream(request, exchange, batches)
            async for _ in batches:
                pass
            # With logprobs a reply can be many megabytes, and `dumps` would hold the GIL for all of them.
            reply = await asyncio.to_thread(lambda: "".join(json.JSONEncoder().iterencode(exchange.whole())).encode())
            return await self._send(request, reply)

    async def _query(self, read: Read[Json], request: web.Request) -> web.StreamResponse:
        with self.gateway.admit(self._caller(request)) as handle:
            reply = await self.gateway.answer(
                handle, functools.partial(encoded_answer, read), await self._read(request)
            )
            return await self._send(request, reply)

    async def _transcribe(self, task: str, request: web.Request) -> web.StreamResponse:
        with self.gateway.admit(self._caller(request)) as handle:
            self.gateway.admit_media(handle)
            upload = Upload(await self._receive(request, request.post), task, self._served, handle)
            windows = upload.windows(self._llm, self.gateway.transcribers)
            if not upload.stream:
                return await self._send(request, await upload.whole(windows), upload.content_type)
            events = upload.events(windows)
            first = await anext(events)  # until now a failure still has its own status
            response = _Stream(headers=_STREAM_HEADERS)
            await response.prepare(request)
            try:
                await self._write(request, response, first)
                async for event in events:
                    await self._write(request, response, event)
            except SpecjaxError as cause:
                response.error = _as_api_error(cause, request)
                await self._write(request, response, failure_event(response.error))
            return response

    def _caller(self, request: web.Request) -> Caller:
        return Caller.of(request, has_key=bool(self._settings.api_keys))

    async def _send(self, request: web.Request, reply: bytes, kind: str = "application/json") -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": kind})
        response.content_length = len(reply)
        await response.prepare(request)
        await self._write(request, response, reply)
        return response

    async def _stream(
        self, request: web.Request, exchange: Exchange, batches: AsyncIterator[list[tuple[int, Delta]]]
    ) -> web.StreamResponse:
        response = _Stream(headers=_STREAM_HEADERS)
        await response.prepare(request)
        opening = exchange.encoded(exchange.first_events())  # held back, as benchmarks take it for the first token
        try:
            async for deltas in batches:
                events = [event for index, delta in deltas for event in exchange.events(index, delta)]
                await self._write(request, response, opening + exchange.encoded(events))
                opening = b""
            end = exchange.last_events()
        except ConnectionError:
            raise
        except Exception as cause:
            response.error = _as_api_error(cause, request)
            end = exchange.failure_events(response.error)
            opening = opening if exchange.opens_before_failing else b""
        await self._write(request, response, opening + exchange.encoded(end) + exchange.end_of_stream)
        return response

    async def _read(self, request: web.Request) -> bytes:
        return await self._receive(request, request.read)

    async def _receive[T](self, request: web.Request, read: Callable[[], Awaitable[T]]) -> T:
        limit = self._served.max_body_bytes
        too_large = ApiError(f"The body is over the limit of {limit} bytes.", status=413, code="request_too_large")
        if (request.content_length or 0) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self._settings.client_timeout):
                return await read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except (
            web.RequestPayloadError,
            HttpProcessingError,
            ValueError,
            LookupError,
            RuntimeError,
        ):  # the last of a form
            raise ApiError("The body is not encoded as its headers say.") from None
        except TimeoutError:
            raise ApiError("The body took too long to arrive.", status=408) from None

    async def _write(self, request: web.Request, response: web.StreamResponse, data: bytes) -> None:
        """Hangs up on a client that has stopped reading."""
        try:
            for start in range(0, len(data), _PIECE):
                async with asyncio.timeout(self._settings.client_timeout):
                    await response.write(data[start : start + _PIECE])
        except TimeoutError:
            if request.transport:
                request.transport.abort()
            raise ConnectionAbortedError from None

    async def _models(self, request: web.Request) -> web.Response:
        names = self._served.names
        listing = {"object": "list", "data": [self._card(name, request) for name in names]}
        pages = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if _is_anthropics(request) else {}
        return web.json_response(listing | pages)

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        self._served.check_name(name)
        return web.json_response(self._card(name, request))

    async def _load_lora(self, request: web.Request) -> web.Response:
        body = await self._lora_body(request, LoadLoraRequest)
        await asyncio.to_thread(self._llm.load_lora, body.lora_name, body.lora_path)
        return web.json_response(self._card(body.lora_name, request))

    async def _unload_lora(self, request: web.Request) -> web.Response:
        body = await self._lora_body(request, LoraRequest)
        self._served.check_name(body.lora_name)
        self._llm.unload_lora(body.lora_name)
        return web.json_response({"id": body.lora_name, "object": "model", "deleted": True})

    async def _lora_body[T: LoraRequest](self, request: web.Request, kind: type[T]) -> T:
        if not self._settings.allow_lora_updates:
            raise ApiError("This server was started without --allow-lora-updates.", status=403)
        body = kind.read(parse_json(await self._read(request)))
        if body.lora_name == self._settings.served_model_name:
            raise refusal("lora_name", "is the name of the model itself")
        return body

    async def _health(self, _: web.Request) -> web.Response:
        self.gateway.check_health()
        return web.json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._monitor.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _card(self, name: str, request: web.Request) -> Json:
        if _is_anthropics(request):
            created = datetime.datetime.fromtimestamp(self._started, datetime.UTC).isoformat()
            facts = {"created_at": created, "lifecycle": "active", "max_input_tokens": self._served.max_model_len}
            return {"type": "model", "id": name, "display_name": name, **facts}
        base = self._settings.served_model_name
        return {
            "id": name,
            "parent": None if name == base else base,
            "object": "model",
            "created": self._started,
            "owned_by": "specjax",
            "max_model_len": self._served.max_model_len,
        }


class _Stream(web.StreamResponse):
    error: ApiError | None = None  # a failure after the status was sent


async def _batches(
    handle: RequestHandle, exchange: Exchange, stopwatch: Stopwatch, record: RequestRecord
) -> AsyncIterator[list[tuple[int, Delta]]]:
    while not exchange.finished:
        deltas = await handle.deltas()
        record.note_tokens()
        for index, delta in deltas:
            exchange.note(index, delta)
            stopwatch.note(index, delta)
        yield deltas


def _is_anthropics(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    """Under the names that OpenAI's clients and Anthropic's look for."""
    if _RECORD in request:
        response.headers["X-Request-Id"] = request[_RECORD].id
        response.headers["Request-Id"] = request[_RECORD].id


def _as_api_error(error: Exception, request: web.Request) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TooLongError):
        message = f"This model's maximum context length is {error.limit} tokens, and the prompt has {error.size}."
        return ApiError(f"{message} Shorten it.", code="context_length_exceeded")
    if isinstance(error, RequestError | ConfigError | CheckpointError):
        return ApiError(str(error))
    if isinstance(error, GenerationError):
        return ApiError(str(error), status=500)
    if isinstance(error, web.HTTPException):
        return ApiError(f"{request.method} {request.path[:100]}: {error.reason}.", status=error.status)
    # Both the path and the error's text can hold a client's words, and the log may be a terminal.
    trace = printable("".join(traceback.format_exception(error)))
    logging.getLogger(__name__).error("%s %r failed\n%s", request.method, request.path, trace)
    return ApiError("The server failed on this request. Its log has the cause.", status=500)
