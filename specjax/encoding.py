"""The one place where the bytes of a user's file become text."""

import json

from specjax.errors import SpecjaxError

MARK = "\ufeff"  # a byte-order mark. Files that were joined keep theirs, which show where each begins


def decode(data: bytes, name: object, error: type[SpecjaxError]) -> str:
    """UTF-8, UTF-16 or UTF-32, without its byte-order mark. Anything else raises `error`, with `name` and the line."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        before = cause.object[: cause.start].decode(cause.encoding, "replace")
        line = 1 + before.count("\n") + before.count("\r") - before.count("\r\n")
        raise error(f"{name}, line {line}: this is not UTF-8 text; save it in UTF-8") from cause
