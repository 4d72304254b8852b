"""Which encoder results lie where on the device, and what is left to encode. Idle ones stay while there is room."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from specjax.engine.executor.runner import Runner
from specjax.engine.requests.media import MediaItem, addresses
from specjax.engine.requests.request import Request
from specjax.model.adapters.lora import NO_ADAPTER
from specjax.paged_attention.pages import SPARE_PAGE


@dataclasses.dataclass(eq=False)
class _Entry:
    key: tuple[object, bytes]
    pages: list[int]
    users: int = 0
    written: int = 0  # of its pieces


class EncoderCache:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._free = list(range(runner.extras.encoder_pages, SPARE_PAGE, -1))
        self._entries = collections.OrderedDict[tuple[object, bytes], _Entry]()  # least recently used first
        self._held: dict[Request, list[tuple[_Entry, MediaItem]]] = {}
        self._under_way: tuple[_Entry, Iterator[int]] | None = None

    def has_room(self, request: Request) -> bool:
        wanted = {_key(request, item): item.pages for item in request.media}
        in_use = {key: len(entry.pages) for key, entry in self._entries.items() if entry.users}
        return sum((wanted | in_use).values()) <= self._runner.extras.encoder_pages

    def enter(self, request: Request, cached: int) -> list[list[int] | None]:
        """The pages of each of its items, after `has_room`. One that the prefix cache has covered needs none."""
        start = 0 if request.wants_logits else cached
        needed = [item for item in request.media if item.reaches(start, request.limit)]
        held = {}
        # Those that are there go first, or making room for the others could evict them.
        for item in sorted(needed, key=lambda item: _key(request, item) not in self._entries):
            key = _key(request, item)
            if key not in self._entries:
                self._entries[key] = _Entry(key, self._allocate(item.pages))
            self._entries.move_to_end(key)
            self._entries[key].users += 1
            held[item] = self._entries[key]
        self._held[request] = [(held[item], item) for item in needed]
        return [held[item].pages if item in held else None for item in request.media]

    def is_ready(self, request: Request) -> bool:
        return all(entry.written == len(item.pieces) for entry, item in self._held.get(request, ()))

    def advance(self, request: Request) -> int:
        """Queue one step, of the pass under way or else of this request's next. Returns its cost, in tokens."""
        if self._under_way is None:
            entry, item = next(each for each in self._held[request] if each[0].written < len(each[1].pieces))
            self._under_way = entry, self._steps(entry, item, request.adapter.slot if request.adapter else NO_ADAPTER)
        return next(self._under_way[1])

    def prefilled(self, request: Request) -> None:
        """Features are needed no longer, unless its last token is one or its prompt is to be run again."""
        last = len(request.prompt) - 1
        if not request.wants_logits and not any(item.reaches(last, last + 1) for item in request.media):
            self.leave(request)

    def leave(self, request: Request) -> None:
        for entry, item in self._held.pop(request, ()):
            entry.users -= 1
            if not entry.users and (entry.written < len(item.pieces) or request.salt is None):
                self._drop(entry)

    def empty(self) -> None:
        for entry in [entry for entry in self._entries.values() if not entry.users]:
            self._drop(entry)

    def _steps(self, entry: _Entry, item: MediaItem, adapter: int) -> Iterator[int]:
        runner = self._runner
        piece = item.pieces[entry.written]
        first = sum(each.count for each in item.pieces[: entry.written])
        places: np.ndarray = addresses(entry.pages, first + piece.count)[first:]
        for network in runner.encoders.networks_for(item.encoder):
            runner.begin_encoding(network, piece.inputs)
            for layer, step in itertools.product(range(runner.encoders.depth(network)), range(runner.encoders.steps)):
                runner.encode_layer(network, layer, step, adapter)
                cost = runner.encoders.step_cost(network, step)
                yield cost
            runner.end_encoding(network, places, adapter)
        entry.written += 1
        self._under_way = None
        yield cost

    def _allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._drop(next(entry for entry in self._entries.values() if not entry.users))
        return [self._free.pop() for _ in range(count)]

    def _drop(self, entry: _Entry) -> None:
        self._free += self._entries.pop(entry.key).pages
        if self._under_way and self._under_way[0] is entry:
            self._under_way = None


def _key(request: Request, item: MediaItem) -> tuple[object, bytes]:
    """Results are shared as far as prefixes are, so that no client can time another's images."""
    return request if request.salt is None else request.salt, item.digest
