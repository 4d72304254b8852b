"""Checks of a setting's type and range, whose errors name the field and what it takes."""

import math
import numbers
from collections.abc import Callable, Sequence

from specjax.errors import ConfigError, RequestError

_LARGEST_FLOAT32 = 3e38


def require(field: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise RequestError(f"{field} must be {expected}, not {value!r:.80}")


def check_count(setting: str, value: object, least: int) -> None:
    if not is_integer(value, least):
        raise ConfigError(f"{setting} must be an integer of at least {least}, not {value!r}")


def is_integer(value: object, low: float = -math.inf, high: float = math.inf) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high


def is_number(value: object, low: float = -_LARGEST_FLOAT32, high: float = _LARGEST_FLOAT32) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def is_list(value: object, of: Callable[[object], bool], least: int = 0, most: float = math.inf) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_sequence and least <= len(value) <= most and all(map(of, value))  # type: ignore[arg-type,call-overload]


def is_token(value: object) -> bool:
    return is_integer(value, 0)
