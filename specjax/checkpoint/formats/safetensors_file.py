"""Tensors in a safetensors file."""

import functools
import json
from pathlib import Path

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
    tensors = {}
    with reading(path), safe_open(path, "numpy") as file:
        for name in file.offset_keys():
            header = file.get_slice(name)
            if (dtype := header.get_dtype()) not in _DTYPES:
                raise CheckpointError(f"{path} stores {name!r} as {dtype}, which specjax does not read")
            read = functools.partial(_read_float8 if dtype.startswith("F8_") else _read, path, name)
            tensors[name] = Tensor(tuple(header.get_shape()), np.dtype(_DTYPES[dtype]), read)
        metadata = file.metadata() or {}
    check_tensors(path, tensors, metadata)
    return tensors


def _read(path: Path, name: str, rows: Rows) -> np.ndarray:
    # The library maps the file, and every page touched stays resident until it is closed.
    with reading(path), safe_open(path, "numpy") as file:
        return file.get_slice(name)[rows] if isinstance(rows, slice) else file.get_tensor(name)


def _read_float8(path: Path, name: str, rows: Rows) -> np.ndarray:
    """The library checks these tensors' places in the file, but cannot give them to NumPy."""
    with reading(path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start = file.tell() + header["data_offsets"][0]
        stored = np.memmap(file, np.uint8, "r", start, tuple(header["shape"]))
        return np.array(stored[rows]).view(_DTYPES[header["dtype"]])
