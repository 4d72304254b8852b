"""The bytes behind a URL in a chat. Whoever wrote the chat can reach only what the operator has allowed."""

import base64
import dataclasses
import http.client
import os
import time
import urllib.parse
import urllib.request
from pathlib import Path

from specjax.errors import RequestError, brief

MAX_FETCHED_BYTES = 2**25
FETCH_SECONDS = 10
_PIECE = 2**16


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise RequestError("its data is not valid base64") from None


@dataclasses.dataclass(frozen=True)
class UrlReader:
    """By default it reads data URLs alone."""

    hosts: tuple[str, ...] = ()  # each as `name` for the scheme's usual port, or `name:port`
    folder: Path | None = None

    def read(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            header, _, data = url.partition(",")
            if not header.lower().endswith(";base64"):
                raise RequestError("a data URL must have the form data:image/png;base64,...")
            return from_base64(data)
        try:
            parts = urllib.parse.urlsplit(url)
        except ValueError:
            raise RequestError(f"{url!r:.80} is not a URL") from None
        if parts.scheme in ("http", "https"):
            return self._fetch(parts)
        if parts.scheme == "file" and not parts.netloc:
            return self._read_file(urllib.request.url2pathname(parts.path))
        raise RequestError(f"{url!r:.80} is not a data, http, https or file URL")

    def _fetch(self, url: urllib.parse.SplitResult) -> bytes:
        """It follows no redirect, which could lead anywhere."""
        if url.netloc.lower() not in (host.lower() for host in self.hosts):
            raise RequestError(
                f"nothing is fetched from {url.netloc!r:.80}. Send a data URL, or allow the host with the server's "
                "--allowed-media-domains"
            )
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = kind(url.netloc, timeout=FETCH_SECONDS)
        deadline = time.monotonic() + FETCH_SECONDS
        data = bytearray()
        try:
            target = urllib.parse.urlunsplit(("", "", url.path or "/", url.query, ""))
            connection.request("GET", target, headers={"User-Agent": "specjax"})
            response = connection.getresponse()
            while response.status == 200 and len(data) <= MAX_FETCHED_BYTES and (piece := response.read1(_PIECE)):
                data += piece
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {FETCH_SECONDS} seconds")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RequestError(f"cannot fetch it from {url.netloc}: {brief(error)}") from None
        finally:
            connection.close()
        if response.status != 200:
            raise RequestError(f"{url.netloc} answered with the status {response.status}, and not with the file")
        return _within_limit(bytes(data))

    def _read_file(self, name: str) -> bytes:
        """A path outside the folder gets one answer whether it exists or not."""
        refusal = RequestError(
            f"{name!r:.80} is not a file in a folder that may be read. Send a data URL, or allow its folder with the "
            "server's --allowed-local-media-path"
        )
        if self.folder is None:
            raise refusal
        try:
            path = Path(os.path.realpath(name))
            if path.is_relative_to(self.folder.resolve()) and path.is_file():
                with path.open("rb") as file:
                    data = file.read(MAX_FETCHED_BYTES + 1)
            else:
                raise refusal
        except (OSError, ValueError):
            raise refusal from None
        return _within_limit(data)


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_FETCHED_BYTES:
        raise RequestError(f"the file is larger than the limit of {MAX_FETCHED_BYTES >> 20} MiB")
    return data
