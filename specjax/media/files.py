"""Opening what a caller gives as a file: a path, its bytes, or a file that is open already."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO, Any

from specjax.errors import RequestError
from specjax.paths import expand


def is_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | io.IOBase)


def name_of(source: object, otherwise: str) -> str:
    """For messages."""
    return os.fspath(source)[:200] if isinstance(source, str | os.PathLike) else otherwise


@contextlib.contextmanager
def opened(source: Any) -> Iterator[IO[bytes]]:
    """A file that can seek, as decoders need."""
    if isinstance(source, bytes | bytearray):
        yield io.BytesIO(source)
    elif isinstance(source, str | os.PathLike):
        try:
            file = expand(os.fspath(source)).open("rb")
        except (OSError, ValueError) as error:
            raise RequestError(f"Cannot read {name_of(source, '')}: {getattr(error, 'strerror', error)}") from None
        with file:
            yield _seekable(file)
    else:
        yield _seekable(source)


def _seekable(file: IO[bytes]) -> IO[bytes]:
    return file if file.seekable() else io.BytesIO(file.read())
