"""A request's JSON as pydantic models, whose refusals are in our words and name the field."""

import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import pydantic

from specjax.encoding import decode
from specjax.errors import RequestError
from specjax.serve.errors import ApiError

type Json = dict[str, Any]

_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}
_TYPE_ERRORS = {"bool_type": bool, "int_type": int, "string_type": str, "list_type": list, "dict_type": dict}


class JsonObject(pydantic.BaseModel):
    """A field that is null counts as absent, and one that is not declared is ignored."""

    model_config = pydantic.ConfigDict(strict=True)

    @classmethod
    def read(cls, value: Any, where: str = "", context: Any = None) -> Self:
        """`where` is the object's path in the body."""
        try:
            return cls.model_validate(value, context=context)
        except pydantic.ValidationError as error:
            raise _api_error(error.errors()[0], where) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


class ClosedObject(JsonObject):
    """Refuses a field that is not declared, but for those that it is told of here."""

    model_config = pydantic.ConfigDict(extra="allow")  # "forbid" would make an error for each of a flood of names

    unchecked: ClassVar[Collection[str]] = ()  # taken with any value
    neutral: ClassVar[Mapping[str, Any]] = {}  # taken with the one value that cannot change a reply

    @pydantic.model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.neutral:
                if value != self.neutral[name]:
                    raise _ExtraError(name, f"is supported only as {_shown(self.neutral[name])}", "unsupported_value")
            elif name not in self.unchecked:
                raise _ExtraError(name[:80], "is not supported by this server", "unsupported_parameter")
        return self


class Tagged:
    """Objects of several kinds, which their `type` tells apart."""

    def __init__(self, kinds: Mapping[str, type[JsonObject]], default: str | None = None) -> None:
        self._kinds = kinds
        self._default = default

    def read(self, value: Any, where: str) -> JsonObject:
        if not isinstance(value, dict):
            raise refusal(where, "must be a JSON object")
        tag = value.get("type") or self._default
        if not isinstance(tag, str) or tag not in self._kinds:
            raise refusal(f"{where}.type", f"must be {' or '.join(map(_shown, self._kinds))}, not {_shown(tag)}")
        return self._kinds[tag].read(value, where)


class _ExtraError(ValueError):
    """Its arguments are the field's name, the problem, and OpenAI's code."""


def any_of(*kinds: type) -> pydantic.PlainValidator:
    """For a union, which pydantic would refuse once for each member."""

    def check(value: Any) -> Any:
        if type(value) not in kinds:
            raise ValueError(_must_be(kinds, value))
        return value

    return pydantic.PlainValidator(check)


def one_of(*choices: str) -> pydantic.AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"must be {' or '.join(map(_shown, choices))}, not {_shown(value)}")
        return value

    return pydantic.AfterValidator(check)


def refusal(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(f"{param} {problem}.", param=param, code=code)


def parse_json(body: bytes) -> Any:
    try:
        text = decode(body, "The body", RequestError)
        # The parser holds the GIL from start to end, unless it has to call Python on the way.
        value = json.loads(
            text,
            parse_int=lambda digits: int(digits),
            object_hook=lambda fields: fields,
            parse_constant=_refuse_constant,
        )
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()  # finds half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}") from None
    return value


def _api_error(error: Mapping[str, Any], where: str) -> ApiError:
    path = [where, *error["loc"]] if where else list(error["loc"])
    param = ".".join(map(str, path))
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, _ExtraError):
        name, problem, code = cause.args
        return refusal(f"{param}.{name}" if param else name, problem, code)
    if error["type"] == "model_type":
        return ApiError(f"{param or 'The body'} must be a JSON object.", param=param or None)
    if error["type"] == "missing":
        return refusal(param, "is required")
    if error["type"] in _TYPE_ERRORS:
        return refusal(param, _must_be([_TYPE_ERRORS[error["type"]]], error["input"]))
    return refusal(param, str(cause or f"is not valid: {error['msg']}"))


def _must_be(kinds: Collection[type], value: Any) -> str:
    return f"must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {_shown(value)}"


def _shown(value: Any) -> str:
    return _KINDS[dict] if isinstance(value, dict) else json.dumps(value)[:60]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")
