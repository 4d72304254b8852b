"""The child process that compiles grammars, as its parent sees it.

Compiling holds the GIL for seconds at worst, and a regex can ask for any amount of memory. Neither may reach the
process that decodes.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from typing import IO, Literal, cast

import tokenizers

from specjax.engine.grammar.automaton import Automaton, too_large
from specjax.errors import RequestError

type Kind = Literal["schema", "regex"]

CPU_SECONDS = 5.0
MEMORY_BYTES = 2**30


class Worker:
    """Starts on first use, and again after a grammar has ended it. It takes one call at a time."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = list(eos_ids)
        self._setup = b""
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, kind: Kind, text: str) -> Automaton:
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            self._send(pickle.dumps((kind, text)))
            reply = pickle.load(cast(IO[bytes], self._running.stdout))
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _cause_of_death(self._running.wait()) from None
        except BaseException:
            # After Ctrl-C, the reply that is still to come would be taken for the next grammar's.
            if self._process is not None:
                self._stop()
            raise
        if isinstance(reply, RequestError):
            raise reply
        return reply

    @property
    def _running(self) -> subprocess.Popen[bytes]:
        assert self._process is not None
        return self._process

    def _start(self) -> None:
        if self._process is not None:
            self._stop()
        # Kept, because writing out a large tokenizer holds the GIL.
        self._setup = self._setup or pickle.dumps(
            (self._tokenizer.to_str(), self._vocab_size, self._eos_ids, CPU_SECONDS, MEMORY_BYTES)
        )
        one_thread = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "specjax.engine.grammar"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | one_thread | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            process_group=0,  # out of reach of the terminal's Ctrl-C
        )
        self._stop = weakref.finalize(self, _end, self._process)
        self._send(self._setup)

    def _send(self, message: bytes) -> None:
        pipe = cast(IO[bytes], self._running.stdin)
        pipe.write(message)
        pipe.flush()


def _end(process: subprocess.Popen[bytes]) -> None:
    # Leaving the block closes the pipes and waits.
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _cause_of_death(code: int) -> RequestError:
    if code == -signal.SIGPROF:
        return too_large(f"compiling it takes more than {CPU_SECONDS:g} s")
    if code == -signal.SIGABRT:
        return too_large(f"compiling it takes more than {MEMORY_BYTES >> 20} MiB")
    return RequestError(f"The process that compiles grammars ended with status {code}.")
