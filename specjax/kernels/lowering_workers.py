"""Processes that lower kernels side by side. Lowering is Python, and most of a first start on Hopper."""

import contextlib
import importlib
import inspect
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future

import jax

from specjax.kernels import device
from specjax.kernels.cache_files import write_entry
from specjax.kernels.lowering_cache import Kernel, code_digest

_MOST_WORKERS = 8
_IDLE_SECONDS = 60

_log = logging.getLogger("specjax")


class LoweringWorkers:
    """Each is a process that never touches the GPU, and a thread that talks to it. Both end once they are idle."""

    def __init__(self, cores: int) -> None:
        self._most = max(min(cores - 1, _MOST_WORKERS), 1)
        self._jobs = queue.SimpleQueue[tuple[Kernel, Future[None]]]()
        self._lock = threading.Lock()
        self._running = 0

    def start(self) -> None:
        """Their imports take seconds, which can pass while the weights load."""
        with self._lock:
            for _ in range(self._most - self._running):
                threading.Thread(target=self._run, name="specjax-lowering", daemon=True).start()
            self._running = self._most

    def submit(self, kernel: Kernel) -> Future[None]:
        future = Future[None]()
        self._jobs.put((kernel, future))
        self.start()
        return future

    def _run(self) -> None:
        process = None
        with contextlib.ExitStack() as ending:
            with contextlib.suppress(OSError):
                process = _spawn()
                ending.callback(_end, process)
            while job := self._next():
                kernel, future = job
                try:
                    _ask(process, kernel)
                except Exception:
                    _log.debug("A worker could not lower %s", kernel.function.__name__, exc_info=True)
                future.set_result(None)

    def _next(self) -> tuple[Kernel, Future[None]] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=_IDLE_SECONDS)
            with self._lock:
                if self._jobs.empty():
                    self._running -= 1
                    return None


def _spawn() -> subprocess.Popen[bytes]:
    settings = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.answer()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        process_group=0,  # out of reach of the terminal's Ctrl-C. It ends with its input
    )


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _ask(process: subprocess.Popen[bytes] | None, kernel: Kernel) -> None:
    assert process and process.stdin and process.stdout and kernel.path
    name = kernel.function.__module__, kernel.function.__qualname__
    surroundings = code_digest(), device.device_profile(), jax.config.jax_enable_x64
    shapes = [(each.shape, each.dtype) for each in kernel.shapes]
    pickle.dump(pickle.dumps((name, surroundings, kernel.structure, shapes, kernel.settings)), process.stdin)
    process.stdin.flush()
    if isinstance(reply := pickle.load(process.stdout), str):
        raise RuntimeError(reply)
    write_entry(kernel.path, reply)


def answer() -> None:
    """A worker's own loop. It replies with a lowered kernel, or with why there is none."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    with contextlib.suppress(EOFError):
        while job := pickle.load(sys.stdin.buffer):
            try:
                reply: bytes | str = _lower(job)
            except Exception as error:
                reply = repr(error)
            pickle.dump(reply, replies)
            replies.flush()


def _lower(job: bytes) -> bytes:
    (module, name), (code, profile, x64), structure, shapes, settings = pickle.loads(job)
    if code != code_digest():
        raise RuntimeError("specjax has changed on disk since the engine began")
    device.plan_for(profile)
    jax.config.update("jax_enable_x64", x64)
    function = inspect.unwrap(getattr(importlib.import_module(module), name))
    return Kernel(function, structure, tuple(jax.ShapeDtypeStruct(*each) for each in shapes), settings).serialized()
