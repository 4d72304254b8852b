"""The types that request parameters are declared with, and checks whose errors name the field and what it takes.

A field is `Annotated[type, Field(..., description=words)]`, and its error is "NAME must be WORDS, not VALUE".
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, get_args

import pydantic
from pydantic import BeforeValidator, Field, GetPydanticSchema

from specjax.errors import ConfigError, RequestError

_LARGEST_FLOAT32 = 3e38


def check_fields(params: Any) -> None:
    """Refuses the first field of a dataclass that is not as declared. The values stay as they were given."""
    try:
        _model(params.__class__).model_validate(vars(params))
    except pydantic.ValidationError as error:
        raise field_error(params, str(error.errors()[0]["loc"][0])) from None


def field_error(params: Any, name: str, expected: str | None = None) -> RequestError:
    """By default in the words of the field's description, where `{other}` stands for another field's value."""
    expected = expected or str(_model(params.__class__).model_fields[name].description).format_map(vars(params))
    return RequestError(f"{name} must be {expected}, not {getattr(params, name)!r:.80}")


@functools.cache
def _model(kind: type) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(kind)}
    return pydantic.create_model(kind.__name__, **fields)


def check_count(setting: str, value: object, least: int) -> None:
    if not is_integer(value, least):
        raise ConfigError(f"{setting} must be an integer of at least {least}, not {value!r}")


def is_integer(value: object, low: float = -math.inf, high: float = math.inf) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high


def is_number(value: object, low: float = -_LARGEST_FLOAT32, high: float = _LARGEST_FLOAT32) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def integers(low: int, high: int) -> Any:
    return Field(ge=low, le=high, description=f"an integer from {low} to {high}")


def floats(low: float, high: float) -> Any:
    return Field(ge=low, le=high, description=f"a number from {low:g} to {high:g}")


def length(least: int, most: float = math.inf) -> BeforeValidator:
    """Unlike pydantic's own bounds, this refuses a long value before any of its items is read."""

    def check(value: Any) -> Any:
        if isinstance(value, Sequence | Mapping) and not least <= len(value) <= most:
            raise ValueError("too short or too long")
        return value

    return BeforeValidator(check)


# pydantic's strict types refuse NumPy's integers and tuples, and its lax ones take "1", True and sets.
def _integer(value: Any) -> int:
    if not is_integer(value):
        raise ValueError("not an integer")
    return int(value)


def _number(value: Any) -> float:
    if not is_number(value):
        raise ValueError("not a number that a float32 holds")
    return float(value)


def _sequence(value: Any) -> Any:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise ValueError("not a sequence")
    return value


def _list_schema(source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
    [item] = get_args(source)
    return handler.generate_schema(Annotated[list[item], pydantic.FailFast(), BeforeValidator(_sequence)])  # type: ignore[valid-type]


type Items[T] = Annotated[Sequence[T], GetPydanticSchema(_list_schema)]
Integer = Annotated[int, BeforeValidator(_integer)]
Number = Annotated[float, BeforeValidator(_number)]
Switch = Annotated[pydantic.StrictBool, Field(description="True or False")]
