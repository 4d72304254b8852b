"""What a `CompilerProcess` runs: pickled grammars in, automata out, until the parent's end of the pipe closes."""

import contextlib
import os
import pickle
import resource
import signal
import sys

import psutil
import tokenizers

from specjax.errors import RequestError
from specjax.grammar.automaton import Automaton, too_large
from specjax.grammar.dfa import byte_dfa
from specjax.grammar.json_schema.schema import schema_regex
from specjax.grammar.lift import lift
from specjax.grammar.vocabulary import Vocabulary
from specjax.grammar.worker import Kind


def main() -> None:
    tokenizer, vocab_size, eos_ids, cpu_seconds, memory_bytes = pickle.load(sys.stdin.buffer)
    vocabulary = Vocabulary(tokenizers.Tokenizer.from_str(tokenizer), vocab_size, eos_ids)
    _limit_memory(memory_bytes)
    os.nice(5)
    # SIGPROF then ends the process even inside native code. It counts CPU time, so a busy machine refuses no more.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    while True:
        kind, text = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        reply = _compile(kind, text, vocabulary)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(reply, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()


def _limit_memory(extra_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Other systems do not enforce this limit, and there the time limit has to do.
    if sys.platform == "linux":
        limit, hard = psutil.Process().memory_info().vms + extra_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


def _compile(kind: Kind, text: str, vocabulary: Vocabulary) -> Automaton | RequestError:
    try:
        return lift(byte_dfa(schema_regex(text) if kind == "schema" else text), vocabulary)
    except RequestError as error:
        return error.with_traceback(None)
    except RecursionError:
        return too_large("its regex is nested too deeply")
    except MemoryError:
        # As Rust does when it runs out, so that the parent has one case to tell, and the next grammar a clean heap.
        os.abort()


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main()
