"""Checksums for the files that specjax writes. They find damage, and are no defence against tampering."""

import hashlib
import zlib
from collections.abc import Buffer, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from specjax.atomic import write_atomically

_BLOCK_BYTES = 1 << 20
_SUFFIX = ".crc32"


def checksum(*buffers: Buffer) -> str:
    return stream_checksum(buffers)


def stream_checksum(blocks: Iterable[Buffer]) -> str:
    """The CRC-32 of the blocks, joined."""
    value = 0
    for block in blocks:
        value = zlib.crc32(block, value)
    return f"{value:08x}"


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return stream_checksum(iter(lambda: file.read(_BLOCK_BYTES), b""))


def write_checked(path: Path, data: bytes) -> None:
    """Write the file whole, with its checksum in another beside it. That goes first, so the file never lacks it."""
    write_atomically(path.with_name(path.name + _SUFFIX), checksum(data).encode())
    write_atomically(path, data)


def is_intact(path: Path) -> bool:
    """Whether the file is as `write_checked` left it. One from a release that wrote no checksums passes."""
    beside = path.with_name(path.name + _SUFFIX)
    return not beside.exists() or beside.read_bytes() == file_checksum(path).encode()


def digest(parts: Iterable[Any]) -> str:
    """A short name for some arrays and plain values."""
    total = hashlib.sha256()
    for part in parts:
        data = part.tobytes() if isinstance(part, np.ndarray) else part if type(part) is bytes else repr(part).encode()
        total.update(len(data).to_bytes(8))
        total.update(data)
    return total.hexdigest()[:16]
