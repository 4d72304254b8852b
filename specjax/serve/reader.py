"""Reads large bodies in child processes.

Parsing JSON and running a chat template hold the GIL, and tokenizing takes a core. In the server's own process, each
would hold up the engine's thread, and with it every stream.
"""

import contextlib
import dataclasses
import io
import json
import logging
import os
import pickle
import queue
import subprocess
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from typing import IO, Any

from specjax.checkpoint.transformers_import import import_transformers
from specjax.errors import SpecjaxError, brief
from specjax.serve.json_object import parse_json
from specjax.serve.served import Served

type Read[T] = Callable[[Any, Served], T]

_NICENESS = 15  # about 3% of a core that the engine wants too
_REST, _LONGEST_REST_SECONDS = 4, 2  # the first is a multiple of the time that a read took


def encoded_answer(read: Read[Any], value: Any, served: Served) -> bytes:
    """A long answer is written out where it was made."""
    return json.dumps(read(value, served)).encode()


class Readers:
    """Any thread may call it. There are as many children as calls at once, each started when it is first needed."""

    def __init__(self, served: Served, cores_are_taken: Callable[[], bool] = lambda: False) -> None:
        """While `cores_are_taken`, a child rests between bodies. At any priority it would stall a CPU's kernels."""
        self._served = served
        self._cores_are_taken = cores_are_taken
        self._idle = queue.LifoQueue[_Child]()
        self._setup: bytes | None = None
        self._can_start = True

    def start(self) -> None:
        """Have a child ready, as one takes seconds to import its libraries."""
        child = self._take()
        if child:
            self._idle.put(child)

    def read[T](self, read: Read[T], body: bytes) -> T:
        child = self._take()
        if child is None:
            return read(parse_json(body), self._served)
        if self._cores_are_taken():
            time.sleep(max(child.rested_at - time.monotonic(), 0))
        began = time.monotonic()
        child.send(pickle.dumps((read, self._served.loras(), body)))
        reply = child.receive(self._served)
        ended = time.monotonic()
        child.rested_at = ended + min(_REST * (ended - began), _LONGEST_REST_SECONDS)
        self._idle.put(child)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _take(self) -> "_Child | None":
        with contextlib.suppress(queue.Empty):
            while (child := self._idle.get_nowait()).has_ended:
                pass
            return child
        if not self._can_start:
            return None
        try:
            # Kept, because writing out a large tokenizer holds the GIL.
            self._setup = self._setup or pickle.dumps(_without_secrets(self._served))
            child = _Child()
            child.send(self._setup)
            failure = child.receive(self._served)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            failure = error
        if failure is None:
            return child
        self._can_start = False
        logging.getLogger(__name__).warning(
            "Large bodies will be read on threads, which slows streams, as the tokenizer cannot be copied to another "
            "process: %s",
            brief(failure),
        )
        return None


class _Child:
    """One process, which ends when this object goes."""

    def __init__(self) -> None:
        settings = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "JAX_PLATFORMS": "cpu"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            process_group=0,  # out of reach of the terminal's Ctrl-C
        )
        self.rested_at = 0.0
        weakref.finalize(self, _end, self._process)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, message: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it, and not as a client that has left
            _send(self._process.stdin, message)

    def receive(self, served: Served) -> Any:
        assert self._process.stdout
        message = _receive(self._process.stdout)
        if message is None:
            raise RuntimeError(f"The process that reads large bodies ended with status {self._process.wait()}.")
        unpickler = pickle.Unpickler(io.BytesIO(message))
        unpickler.persistent_load = lambda _: served  # type: ignore[method-assign]
        return unpickler.load()


def main() -> None:
    """The child's loop."""
    os.nice(_NICENESS)
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is no reply
    import_transformers()
    with contextlib.suppress(BrokenPipeError):
        try:
            served = pickle.loads(_receive(requests) or b"")
        except Exception as error:
            return _send(replies, _pickled(RuntimeError(repr(error))))
        _send(replies, _pickled(None))
        while message := _receive(requests):
            _send(replies, _answer(message, served))


def _answer(message: bytes, served: Served) -> bytes:
    try:
        read, loras, body = pickle.loads(message)
        return _pickled(read(parse_json(body), dataclasses.replace(served, loras=loras.copy)))
    except SpecjaxError as error:
        return _pickled(error)
    except Exception as error:
        return _pickled(RuntimeError("".join(traceback.format_exception(error))))


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """The parent has its own."""
        return "served" if isinstance(value, Served) else None


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _without_secrets(served: Served) -> Served:
    return dataclasses.replace(served, settings=dataclasses.replace(served.settings, api_key=None), loras=list)


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes | None:
    size = int.from_bytes(pipe.read(8))
    message = pipe.read(size)
    return message if size and len(message) == size else None


def _end(process: subprocess.Popen[bytes]) -> None:
    # Leaving the block closes the pipes and waits.
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
