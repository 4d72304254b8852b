"""The child process that compiles grammars, as its parent sees it.

Compiling holds the GIL for seconds at worst, and may take much memory. Neither may reach the process that decodes.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence

import tokenizers

from specjax.errors import RequestError
from specjax.grammar.automaton import Automaton
from specjax.grammar.job import Job
from specjax.grammar.limits import too_large

MEMORY_BYTES = 2**30


class CompilerProcess:
    """Starts on first use, and again after a grammar has ended it. It takes one call at a time."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = list(eos_ids)
        self._setup = b""
        self._child: _Child | None = None

    def compile(self, job: Job) -> Automaton:
        if self._child is None or self._child.process.poll() is not None:
            # Kept, because writing out a large tokenizer holds the GIL.
            self._setup = self._setup or pickle.dumps(
                (self._tokenizer.to_str(), self._vocab_size, self._eos_ids, MEMORY_BYTES)
            )
            self._child = _Child()
            reply = self._child.ask(self._setup + pickle.dumps(job))
        else:
            reply = self._child.ask(pickle.dumps(job))
        if isinstance(reply, RequestError):
            raise reply
        return reply


class _Child:
    """One process, which ends when this object goes."""

    def __init__(self) -> None:
        one_thread = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "specjax.grammar"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | one_thread | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            process_group=0,  # out of reach of the terminal's Ctrl-C
        )
        self._end = weakref.finalize(self, _end, self.process)

    def ask(self, message: bytes) -> Automaton | RequestError:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(message)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._end()
            return _cause_of_death(self.process.returncode)
        except BaseException:
            # After Ctrl-C, the reply that is still to come would be taken for the next grammar's.
            self._end()
            raise


def _end(process: subprocess.Popen[bytes]) -> None:
    # Leaving the block closes the pipes and waits.
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _cause_of_death(code: int) -> RequestError:
    if code == -signal.SIGABRT:
        return too_large(f"compiling it takes more than {MEMORY_BYTES >> 20} MiB")
    return RequestError(f"The process that compiles grammars ended with status {code}.")
