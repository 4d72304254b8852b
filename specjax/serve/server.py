"""Listens until a signal comes, then drains."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiohttp import web

from specjax import terminal
from specjax.errors import ConfigError
from specjax.serve.app import Api
from specjax.serve.request_log import LOGGER
from specjax.serve.settings import ServerSettings

if TYPE_CHECKING:
    from specjax.engine.llm import LLM

_BACKLOG = 2048
_SWITCH_SECONDS = 0.0005
_LAST_WORDS_SECONDS = 1  # for requests that were cut off to send their error


def serve(llm: LLM, settings: ServerSettings) -> None:
    """Answer HTTP requests until SIGTERM or SIGINT. Warm the `llm` up first, or early requests will compile."""
    with listen(settings) as listener, _short_pauses(), _log_on_stderr():
        asyncio.run(_run(llm, settings, listener))


def listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}") from error


@contextlib.contextmanager
def _log_on_stderr() -> Iterator[None]:
    """Unless the program has set up logging for itself."""
    if LOGGER.level == logging.NOTSET:
        LOGGER.setLevel(logging.INFO)
    handler = logging.NullHandler() if LOGGER.hasHandlers() else logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    LOGGER.addHandler(handler)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)


@contextlib.contextmanager
def _short_pauses() -> Iterator[None]:
    """Two things in Python would hold up the engine's thread, and with it every stream.

    A full collection walks all of JAX's objects. And after each call into JAX, the thread waits a whole switch interval
    for the GIL if another is busy with a long chat template or schema.
    """
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)


async def _run(llm: LLM, settings: ServerSettings, listener: socket.socket) -> None:
    api, signalled = Api(llm, settings), asyncio.Event()
    threading.Thread(target=api.gateway.readers.start, daemon=True).start()
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    runner = web.AppRunner(api.app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WORDS_SECONDS)
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=_BACKLOG)
        await site.start()
        terminal.say(f"Serving {settings.served_model_name} at {site.name}/v1")
        await signalled.wait()
        signalled.clear()
        terminal.say(f"Draining {len(api.gateway)} requests; signal again to stop now")
        ends = [asyncio.create_task(api.gateway.drain()), asyncio.create_task(signalled.wait())]
        await asyncio.wait(ends, timeout=settings.drain_timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        api.gateway.close()
        await runner.cleanup()
