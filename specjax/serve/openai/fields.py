"""Reads a request's JSON field by field, so that whatever nobody read can be refused."""

import json
from collections.abc import Collection, Mapping
from typing import Any, Self

from specjax.encoding import decode
from specjax.errors import RequestError
from specjax.serve.errors import ApiError

_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Fields:
    """One JSON object. A field that is null counts as absent."""

    def __init__(self, value: Any, where: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{where or 'The body'} must be a JSON object.", param=where or None)
        self._left = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{where}." if where else ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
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
        return cls(value)

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        """The field's value, which must be of one of these kinds if any are given."""
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if kinds and type(value) not in kinds:
            raise self.error(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {_shown(value)}")
        return value

    def need(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            raise self.error(name, "is required")
        return self.take(name, *kinds)

    def one_of(self, name: str, *choices: str) -> str:
        if (value := self.need(name, str)) not in choices:
            raise self.error(name, f"must be {' or '.join(map(_shown, choices))}, not {_shown(value)}")
        return value

    def inner(self, name: str) -> "Fields":
        """The object in a field, or an empty one."""
        return Fields(self.take(name, default={}), self._prefix + name)

    def finish(self, inert: Collection[str] = (), neutral: Mapping[str, Any] | None = None) -> None:
        """Refuse the fields that are left, but for those that cannot change a reply, or do not at this value."""
        for name, value in self._left.items():
            if neutral and name in neutral:
                if value != neutral[name]:
                    raise self.error(name, f"is supported only as {_shown(neutral[name])}", "unsupported_value")
            elif name not in inert:
                raise self.error(name[:80], "is not supported by this server", "unsupported_parameter")

    def error(self, name: str, problem: str, code: str | None = None) -> ApiError:
        return ApiError(f"{self._prefix}{name} {problem}.", param=self._prefix + name, code=code)

    def __bool__(self) -> bool:
        return bool(self._left)


def _shown(value: Any) -> str:
    return _KINDS[type(value)] if isinstance(value, dict) else json.dumps(value)[:60]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")
