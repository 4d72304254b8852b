"""Which full pages are kept for later requests, and under what text.

The host never learns page ids, and so never waits for them. It refers to cached pages by handle, and a table on the
device maps handles to page ids.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from specjax.engine.requests.media import MediaItem
from specjax.engine.requests.prompts import Vectors
from specjax.paged_attention.pages import PAGE_SIZE

NO_HANDLE = 0  # always holds the spare page


def pinned_salt(adapter_salt: bytes) -> bytes:
    """No request has it, as their salts are longer."""
    return hashlib.sha256(adapter_salt).digest()[:15]


def page_keys(
    tokens: Sequence[int], salt: bytes, vectors: Vectors | None = None, media: Sequence[MediaItem] = ()
) -> list[bytes]:
    """A key for each page that a token follows. It covers that token too, which EAGLE's last slot has taken in."""
    ids, digest, keys = np.array(tokens, np.int32), hashlib.sha256(hashlib.sha256(salt).digest()), []
    for end in range(PAGE_SIZE, len(ids), PAGE_SIZE):
        digest.update(ids[end - PAGE_SIZE : end + 1].tobytes())
        if vectors:
            digest.update(vectors.between(end - PAGE_SIZE, end + 1).tobytes())
        for item in media:
            if item.reaches(end - PAGE_SIZE, end + 1):
                digest.update(item.digest)
        keys.append(digest.digest())
    return keys


@dataclasses.dataclass(eq=False)
class Entry:
    key: bytes
    handle: int
    users: int = 0
    pinned: bool = False


class PrefixCache:
    def __init__(self, pages: int) -> None:
        self._entries: dict[bytes, Entry] = {}
        self._idle = collections.OrderedDict[Entry, None]()  # unused and not pinned, least recently used first
        self._handles = list(range(pages, NO_HANDLE, -1))

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def evictable(self) -> int:
        return len(self._idle)

    @property
    def in_use(self) -> int:
        return sum(entry.users > 0 for entry in list(self._entries.values()))

    def __getitem__(self, key: bytes) -> Entry:
        return self._entries[key]

    def has(self, key: bytes, *, pinned: bool = False) -> bool:
        return key in self._entries and (self._entries[key].pinned or not pinned)

    def add(self, key: bytes) -> Entry | None:
        """A new entry, which the caller uses; or None if there is one already."""
        if key in self._entries:
            return None
        self._entries[key] = Entry(key, self._handles.pop(), users=1)
        return self._entries[key]

    def use(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.users += 1
            self._idle.pop(entry, None)

    def leave(self, entries: Sequence[Entry]) -> None:
        # Later pages go first, since a page is of no use without those before it.
        for entry in reversed(entries):
            entry.users -= 1
            if not entry.users and not entry.pinned:
                self._idle[entry] = None

    def touch(self, keys: Iterable[bytes]) -> None:
        entries = self._known(keys)
        self.use(entries)
        self.leave(entries)

    def pin(self, keys: Iterable[bytes]) -> None:
        for entry in self._known(keys):
            entry.pinned = True
            self._idle.pop(entry, None)

    def unpin_all(self) -> None:
        self.unpin(self._entries)

    def unpin(self, keys: Iterable[bytes]) -> None:
        pinned = [entry for entry in self._known(keys) if entry.pinned]
        self.use(pinned)
        for entry in pinned:
            entry.pinned = False
        self.leave(pinned)

    def evict(self, count: int) -> list[int]:
        """Drop this many idle entries, and return their handles."""
        handles = [self._entries.pop(self._idle.popitem(last=False)[0].key).handle for _ in range(count)]
        self._handles += handles
        return handles

    def _known(self, keys: Iterable[bytes]) -> list[Entry]:
        return [self._entries[key] for key in keys if key in self._entries]
