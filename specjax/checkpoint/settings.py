"""Reading one key of a config.json."""

from collections.abc import Mapping
from typing import Any

from specjax.errors import CheckpointError

type Json = Mapping[str, Any]

_TOO_LARGE = 2**63  # for a shape, or to go into float arithmetic
_EXPECTED = {int: "a positive integer", float: "a positive number", bool: "true or false", dict: "an object"}


def setting[T](raw: Json, key: str, kind: type[T], default: T | None = None) -> T:
    """A null counts as missing, and a key with no default is required."""
    value: Any = raw.get(key)
    if value is None:
        if default is None:
            raise CheckpointError(f"config.json has no {key}")
        return default
    in_range = type(value) not in (int, float) or 0 < value < _TOO_LARGE
    if in_range and kind is float and type(value) is int:
        value = float(value)
    if not in_range or type(value) is not kind:
        raise CheckpointError(f"{key} in config.json must be {_EXPECTED[kind]}, not {value!r:.60}")
    return value
