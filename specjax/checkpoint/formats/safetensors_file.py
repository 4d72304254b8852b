"""Tensors in a safetensors file."""

import functools
import json
import math
import os
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from specjax.checkpoint.files import reading
from specjax.checkpoint.integrity import check_tensors
from specjax.checkpoint.tensor import Rows, Tensor
from specjax.errors import CheckpointError

_DTYPES = {
    "F64": jnp.float64,
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "I64": jnp.int64,
    "I32": jnp.int32,
    "I16": jnp.int16,
    "I8": jnp.int8,
    "U8": jnp.uint8,
    "BOOL": jnp.bool,
}


def open_safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. Its own reads would map it, and parse its header, for every block."""
    tensors = {}
    with reading(path), safe_open(path, "numpy") as checked, path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        version = _version(file)
        for name in checked.offset_keys():
            header = checked.get_slice(name)
            if (stored := header.get_dtype()) not in _DTYPES:
                raise CheckpointError(f"{path} stores {name!r} as {stored}, which specjax does not read")
            shape, dtype = tuple(header.get_shape()), np.dtype(_DTYPES[stored])
            start = file.tell() + entries[name]["data_offsets"][0]
            tensors[name] = Tensor(shape, dtype, functools.partial(_read, path, version, start, shape, dtype))
        metadata = checked.metadata() or {}
    check_tensors(path, tensors, metadata)
    return tensors


def _read(
    path: Path, version: tuple[int, int], start: int, shape: tuple[int, ...], dtype: np.dtype, rows: Rows
) -> np.ndarray:
    if isinstance(rows, slice):
        first, stop, _ = rows.indices(shape[0])
        start += first * math.prod(shape[1:]) * dtype.itemsize
        shape = stop - first, *shape[1:]
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    with reading(path), path.open("rb") as file:
        file.seek(start)
        if _version(file) != version or file.readinto(data.data) < len(data):
            raise ValueError("it has changed since it was opened")
    return data.view(dtype).reshape(shape)


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
