"""Several hosts as one engine. The first schedules, and the others repeat each call that it makes to its devices.

Scheduling follows the clock and the arrival of requests, so hosts could not each work it out. Calls travel through the
key-value store of `jax.distributed`, which does not wait for the devices as a collective would.
"""

import atexit
import base64
import io
import itertools
import json
import math
import secrets
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

_WAIT_MILLISECONDS = 60_000
_PIECE = 2**21  # bytes; gRPC limits the size of a message
_LARGEST_TRANSFER = 2**26  # bytes; a collective takes that much of every device's memory


class Broadcaster:
    """Every host must make one at the same point."""

    def __init__(self) -> None:
        # The hosts reach a program by different calls. With those in its metadata, XLA takes it for another program on
        # each host, and their collectives wait for one another for ever.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        self.leads, self._numbers, self._open = jax.process_index() == 0, itertools.count(), True
        self._channel = int(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))
        self._store: Any = distributed.global_state.client
        atexit.register(self.close)

    def send(self, name: str, *arguments: Any) -> None:
        """The arguments are what JSON holds, and NumPy arrays. A follower sends nothing."""
        if not (self.leads and self._open):
            return
        line = json.dumps([name, *arguments], default=_encode).encode() + b"\n"
        for start in range(0, len(line), _PIECE):
            number = next(self._numbers)
            for host in range(1, jax.process_count()):
                self._store.key_value_set_bytes(self._key(host, number), line[start : start + _PIECE])

    def close(self) -> None:
        """Let the followers go."""
        self.send("")
        self._open = False

    def calls(self) -> Iterator[tuple[str, list[Any]]]:
        """A follower's calls, until the leader closes. If the leader dies, `jax.distributed` ends this process."""
        while True:
            line = bytearray()
            while not line.endswith(b"\n"):
                line += self._receive(self._key(jax.process_index(), next(self._numbers)))
            name, *arguments = json.loads(line, object_hook=_decode)
            if not name:
                return
            yield name, arguments

    def _receive(self, key: str) -> bytes:
        while True:
            try:
                message = self._store.blocking_key_value_get_bytes(key, _WAIT_MILLISECONDS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            else:
                self._store.key_value_delete(key)
                return message

    def _key(self, host: int, number: int) -> str:
        return f"specjax/{self._channel}/{host}/{number}"


def from_first_host[T](shapes: T, tree: T | None) -> T:
    """The first host's `tree` on every host, as NumPy arrays of these shapes and dtypes. All must call this at once.

    It travels over the devices' links, as the key-value store is too slow for weights.
    """
    leaves, structure = jax.tree.flatten(shapes)
    arrays = [None] * len(leaves) if tree is None else jax.tree.leaves(tree)
    return jax.tree.unflatten(structure, list(itertools.starmap(_transferred, zip(leaves, arrays, strict=True))))


def _transferred(like: jax.ShapeDtypeStruct, array: Any) -> np.ndarray:
    """The transfer is a sum with zeros, so it takes the bits as integers. Few sizes make few programs."""
    size = math.prod(like.shape) * like.dtype.itemsize
    piece = min(max(1 << (size - 1).bit_length(), 4), _LARGEST_TRANSFER)
    data = np.zeros(size + -size % piece, np.uint8)
    if array is not None:
        data[:size].view(like.dtype)[:] = np.asarray(array).ravel()
    for words in data.view(np.uint32).reshape(-1, piece // 4):
        words[:] = multihost_utils.broadcast_one_to_all(words)
    return data[:size].view(like.dtype).reshape(like.shape)


def _encode(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if isinstance(value, np.generic):
        return value.item()
    np.save(buffer := io.BytesIO(), value, allow_pickle=False)
    return {"npy": base64.b64encode(buffer.getvalue()).decode()}


def _decode(fields: dict[str, Any]) -> Any:
    return np.load(io.BytesIO(base64.b64decode(fields["npy"]))) if "npy" in fields else fields
