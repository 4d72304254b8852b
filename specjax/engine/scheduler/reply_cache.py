"""The latest replies of each cache scope, for `suffix` to draft from. No scope ever sees another's."""

import collections
import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

_TOKENS_PER_SCOPE = 8192
_MOST_SCOPES = 1024  # and so at most 32 MiB

_NONE = np.zeros(0, np.int32)


class ReplyCache:
    def __init__(self) -> None:
        self._scopes = collections.OrderedDict[bytes, np.ndarray]()  # the least recently written first

    def add(self, salt: bytes, tokens: Sequence[int]) -> None:
        key = _key(salt)
        joined = np.concatenate([self._scopes.pop(key, _NONE), np.array(tokens[-_TOKENS_PER_SCOPE:], np.int32)])
        self._scopes[key] = joined[-_TOKENS_PER_SCOPE:].copy()
        if len(self._scopes) > _MOST_SCOPES:
            self._scopes.popitem(last=False)

    def latest(self, salt: bytes, most: int) -> Int[np.ndarray, " n"]:
        """One reply after another, with the newest last."""
        return self._scopes.get(_key(salt), _NONE)[-most:] if most > 0 else _NONE


def _key(salt: bytes) -> bytes:
    return hashlib.sha256(salt).digest()  # a salt may be as long as a request's body
