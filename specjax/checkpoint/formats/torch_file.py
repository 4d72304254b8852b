"""Tensors in a file written by `torch.save`, in the zip format or the one before it, read without torch."""

import contextlib
import dataclasses
import functools
import io
import mmap
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from specjax.checkpoint.files import reading
from specjax.checkpoint.formats.unpickle import Storage, StorageView, next_pickle
from specjax.checkpoint.tensor import Rows, Tensor
from specjax.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_COUNT_BYTES = 8

# Opens a file that stands at the first byte of a storage.
type _Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
# Finds the tensors in what was pickled.
type _Finder = Callable[[Any], Iterable[StorageView]]


def open_torch_file(path: Path) -> dict[str, Tensor]:
    with reading(path):
        views, openers = _open(path, lambda state: _state_dict(state, path).values())
        return {
            name: Tensor(view.shape, view.storage.dtype, functools.partial(_read, path, openers[view.storage], view))
            for name, view in views.items()
        }


def read_torch_value(path: Path) -> object:
    """The one tensor that was saved, as an array, or else the plain Python value."""
    with reading(path):
        value, openers = _open(path, lambda value: [value] if isinstance(value, StorageView) else [])
        return _read(path, openers[value.storage], value, ...) if isinstance(value, StorageView) else value


def _open(path: Path, find: _Finder) -> tuple[Any, dict[Storage, _Opener]]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return _open_zip(path, find) if is_zip else _open_legacy(path, find)


def _open_zip(path: Path, find: _Finder) -> tuple[Any, dict[Storage, _Opener]]:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        root = members[0].partition("/")[0]
        if f"{root}/byteorder" in members and archive.read(f"{root}/byteorder") != b"little":
            raise _big_endian_error(path)
        state = next_pickle(io.BytesIO(archive.read(f"{root}/data.pkl")), path)
        openers: dict[Storage, _Opener] = {}
        for storage in {view.storage for view in find(state)}:
            member = archive.getinfo(f"{root}/data/{storage.key}")
            if member.file_size != storage.size * storage.dtype.itemsize:
                raise ValueError("a storage has the wrong length")
            openers[storage] = functools.partial(_zip_member, path, member.filename)
    return state, openers


def _open_legacy(path: Path, find: _Finder) -> tuple[Any, dict[Storage, _Opener]]:
    """Five pickles come first. The last lists the storages that follow, each led by its count of elements."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        if next_pickle(stream, path) != _LEGACY_MAGIC:
            raise ValueError("it is not a PyTorch file")
        _version, system, state, keys = (next_pickle(stream, path) for _ in range(4))
        position, end = stream.tell(), len(stream)
    if not system["little_endian"]:
        raise _big_endian_error(path)
    storages = {view.storage.key: view.storage for view in find(state)}
    openers: dict[Storage, _Opener] = {}
    for storage in (storages[key] for key in keys):
        position += _LEGACY_COUNT_BYTES
        openers[storage] = functools.partial(_file_at, path, position)
        position += storage.size * storage.dtype.itemsize
    if position != end:
        raise ValueError(f"it has {end} bytes, and its tensors need {position}")
    return state, openers


def _state_dict(state: object, path: Path) -> dict[str, StorageView]:
    if not isinstance(state, dict) or not all(
        isinstance(n, str) and isinstance(v, StorageView) for n, v in state.items()
    ):
        raise CheckpointError(f"{path} holds more than named tensors; save the model's state dict alone")
    return dict(state)


def _big_endian_error(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is not little-endian; save it again as safetensors")


@contextlib.contextmanager
def _zip_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield file


@contextlib.contextmanager
def _file_at(path: Path, position: int) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        file.seek(position)
        yield file


def _read(path: Path, opener: _Opener, view: StorageView, rows: Rows) -> np.ndarray:
    if isinstance(rows, slice):
        offset = view.offset + rows.start * view.strides[0]
        view = dataclasses.replace(view, offset=offset, shape=(rows.stop - rows.start, *view.shape[1:]))
    dtype = view.storage.dtype
    with reading(path), opener() as file:
        file.seek(view.offset * dtype.itemsize, io.SEEK_CUR)
        data = file.read(view.span * dtype.itemsize)
        # Unlike `as_strided`, this constructor checks the strides against the buffer.
        return np.ndarray(view.shape, dtype, data, strides=[stride * dtype.itemsize for stride in view.strides])
