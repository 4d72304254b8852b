"""Who sent a request. That decides whose cached prefixes it may use, and whose share of the server it takes."""

import dataclasses
import hashlib
import hmac
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from aiohttp import web

from specjax.engine.scheduler.fairness import Group
from specjax.serve.errors import ApiError

PERSON_FIELDS = ("user", "safety_identifier")
SCOPE_FIELDS = (*PERSON_FIELDS, "prompt_cache_key", "cache_salt")
_MOST_PROXIES = 4


@dataclasses.dataclass(frozen=True)
class Caller:
    token: str = dataclasses.field(repr=False)  # a digest, as no secret should travel further than it must
    has_key: bool  # whether the token is one of the server's keys
    # The peer, then the clients that proxies say they speak for, nearest first. Each only narrows the one before,
    # so a forged one reaches nothing that would have been out of reach without it.
    addresses: tuple[str, ...]

    @classmethod
    def of(cls, request: web.Request, *, has_key: bool) -> Self:
        scheme, token = _authorization(request)
        forwarded = ",".join(request.headers.getall("X-Forwarded-For", ()))
        hops = [hop.strip() for hop in reversed(forwarded.split(",")) if hop.strip()]
        return cls(_digest(token or scheme), has_key, (request.remote or "", *hops[:_MOST_PROXIES]))

    @property
    def group(self) -> Group:
        """What a client cannot make up comes first, so making up the rest only divides its own share."""
        if self.has_key:
            return (self.token, *self.addresses)
        return (*self.addresses, self.token)

    def group_of(self, fields: Mapping[str, Any]) -> Group:
        """Narrowed to the person for whom it asks."""
        return (*self.group, _digest([fields.get(name) for name in PERSON_FIELDS]))

    def cache_salt(self, fields: Mapping[str, Any]) -> str:
        """A token that nobody checks is not enough to go by, since many clients send the same placeholder."""
        named = self.has_key or bool(fields)
        return _digest([self.token, [fields.get(name) for name in SCOPE_FIELDS], None if named else self.addresses])


def check_key(request: web.Request, keys: Sequence[str]) -> None:
    """Refuses a caller who has none of the keys, if there are any."""
    scheme, token = _authorization(request)
    matches = [hmac.compare_digest(_bytes(token), _bytes(key)) for key in keys]
    if keys and not (scheme.lower() == "bearer" and any(matches)):
        raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")


def _authorization(request: web.Request) -> tuple[str, str]:
    """Anthropic's clients send their key in a header of its own."""
    if "X-Api-Key" in request.headers and "Authorization" not in request.headers:
        return "Bearer", request.headers["X-Api-Key"]
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return scheme, token


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
