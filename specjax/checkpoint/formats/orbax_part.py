"""Tensors in one Orbax checkpoint: a flat tree, keyed by their names.

Orbax restores an array only whole, so they are read with TensorStore, the library that it stores them with.
"""

import functools
import os
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoint.files import reading
from specjax.checkpoint.tensor import Rows, Tensor
from specjax.errors import CheckpointError

# A chunk is buffered whole when any of it is read.
_CHUNK_BYTES = 1 << 20
_HEADER_SUFFIX = "/.zarray"


def write_part(part: Path, tensors: Mapping[str, Tensor]) -> None:
    import orbax.checkpoint as ocp  # takes most of a second

    _claim_space(part.parent, sum(tensor.nbytes for tensor in tensors.values()))
    arrays = {name: tensor.read() for name, tensor in tensors.items()}
    save_args = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    # Weights barely compress, and would load more slowly.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)
    # Off the main thread, a save outlasts Ctrl-C. Cut short, its own threads would write on while we clean up.
    with ocp.Checkpointer(handler) as checkpointer, ThreadPoolExecutor(1) as thread:
        thread.submit(checkpointer.save, part, args=ocp.args.PyTreeSave(arrays, save_args=save_args)).result()


def open_part(part: Path) -> dict[str, Tensor]:
    import tensorstore as ts  # which other formats should not wait for

    if not part.is_dir():
        raise CheckpointError(f"{part} is missing; copy or convert the checkpoint again")
    tensors = {}
    with reading(part):
        store = ts.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{part}/"}}).result()
        for key in map(bytes.decode, store.list().result()):
            if key.endswith(_HEADER_SUFFIX):
                name = key.removesuffix(_HEADER_SUFFIX)
                spec = {"driver": "zarr", "fill_missing_data_reads": False}
                array = ts.open(spec, kvstore=store / f"{name}/", read=True).result()
                tensors[name] = Tensor(array.shape, array.dtype.numpy_dtype, functools.partial(_read, part, array))
        if not tensors:
            raise ValueError("it holds no tensors")
    return tensors


def _read(part: Path, array: Any, rows: Rows) -> np.ndarray:
    with reading(part):
        return array[rows].read().result()


def _claim_space(folder: Path, size: int) -> None:
    """Meet a full disk or a quota here, as one `OSError`. Inside Orbax it prints a traceback for each pending write."""
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size + _CHUNK_BYTES)
