"""What a `CompilerProcess` runs: pickled grammars in, automata out, until the parent's end of the pipe closes."""

import contextlib
import gc
import os
import pickle
import resource
import signal
import sys

import psutil
import tokenizers

from specjax.errors import RequestError
from specjax.grammar.automaton import Automaton
from specjax.grammar.build.vocabulary import Vocabulary
from specjax.grammar.job import Job
from specjax.grammar.pipeline import compile_job


def main() -> None:
    os.nice(19)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    tokenizer, vocab_size, eos_ids, memory_bytes = pickle.load(sys.stdin.buffer)
    vocabulary = Vocabulary(tokenizers.Tokenizer.from_str(tokenizer), vocab_size, eos_ids)
    _limit_memory(memory_bytes)
    # Compiling makes millions of small tuples, which the collector would walk again and again.
    gc.freeze()
    gc.disable()
    while True:
        reply = _compile(pickle.load(sys.stdin.buffer), vocabulary)
        pickle.dump(reply, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()
        gc.collect()


def _limit_memory(extra_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Other systems do not enforce this limit, and there the limit on steps has to do.
    if sys.platform == "linux":
        limit, hard = psutil.Process().memory_info().vms + extra_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


def _compile(job: Job, vocabulary: Vocabulary) -> Automaton | RequestError:
    try:
        return compile_job(job, vocabulary)
    except RequestError as error:
        return error.with_traceback(None)
    except MemoryError:
        # The next grammar gets a new process, and with it a clean heap.
        os.abort()


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main()
