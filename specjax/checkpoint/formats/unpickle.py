"""Reading the pickle inside a PyTorch file as data. Nothing that it names is ever imported or called."""

import collections
import dataclasses
import io
import math
import pickle
import pickletools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax.errors import CheckpointError

_STORAGES = {
    "DoubleStorage": jnp.float64,
    "FloatStorage": jnp.float32,
    "HalfStorage": jnp.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": jnp.int64,
    "IntStorage": jnp.int32,
    "ShortStorage": jnp.int16,
    "CharStorage": jnp.int8,
    "ByteStorage": jnp.uint8,
    "BoolStorage": jnp.bool,
}


@dataclasses.dataclass(frozen=True)
class Storage:
    """A run of `size` elements, kept outside the pickle under `key`."""

    key: str
    dtype: np.dtype
    size: int

    def __setstate__(self, state: object) -> None:
        raise ValueError("a storage is changed after it was checked")


@dataclasses.dataclass(frozen=True)
class StorageView:
    """A tensor as PyTorch sees it. The offset and the strides count elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """How many elements lie between the first and the last, both included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))

    def __setstate__(self, state: object) -> None:
        raise ValueError("a tensor is changed after it was checked")

    def __post_init__(self) -> None:
        storage = self.storage
        if not isinstance(storage, Storage):
            raise ValueError("a tensor has no storage")
        if not (type(self.shape) is type(self.strides) is tuple and len(self.shape) == len(self.strides)):
            raise ValueError("a tensor's strides do not match its shape")
        if not all(type(n) is int and n >= 0 for n in (storage.size, self.offset, *self.shape, *self.strides)):
            raise ValueError("a tensor's sizes are not natural numbers")
        if self.offset + self.span > storage.size or math.prod(self.shape) > storage.size:
            raise ValueError("a tensor is larger than its storage")


def next_pickle(stream: Any, path: Path) -> Any:
    """Consume one pickle from bytes in memory or a mapped file, where a false length cannot allocate anything."""
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        # The unpickler would grow its memo to whatever index it is told.
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count:
            raise ValueError("a memo index is out of range")
    length = stream.tell() - start
    stream.seek(start)
    return _Unpickler(stream.read(length), path).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        # Each function is made afresh, so attributes that a pickle sets on it are thrown away with it.
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: StorageView(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda view, *_: view
            case "torch._tensor", "_rebuild_from_type_v2":  # a tensor with Python attributes, such as a buffer
                return lambda rebuild, _type, arguments, _attributes: rebuild(*arguments)
            case "torch", _ if name in _STORAGES or name == "Tensor":
                return name
        raise CheckpointError(
            f"{self._path} refers to {f'{module}.{name}'[:80]!r}, and specjax runs no code from a checkpoint; "
            "save a plain state dict, or use safetensors"
        )

    def persistent_load(self, identity: Any) -> Storage:
        match identity:
            case ("storage", str(kind), str(key), _, int(size)) | ("storage", str(kind), str(key), _, int(size), None):
                return Storage(key, np.dtype(_STORAGES[kind]), size)
        raise ValueError("a storage is not described as PyTorch describes one")
