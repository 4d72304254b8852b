"""Who holds what on the device: slots, pages, cached prefixes and room for grammars and vectors.

The host counts the most pages that each row can come to hold before its next report, so no row ever runs out.
"""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence

from specjax.decode.state import slots_per_round
from specjax.engine.executor.runner import Runner
from specjax.engine.requests.prompts import Vectors
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.buffer_allocator import BLOCK, VECTOR_BLOCK, ArenaMap, arena_cells, cells_of
from specjax.engine.scheduler.prefix_cache import NO_PLACE, Entry, PrefixCache
from specjax.engine.setup.capacity import Window
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_EVERY_COLUMN = 2**31 - 1

_log = logging.getLogger("specjax")


@dataclasses.dataclass(eq=False)
class Seat:
    """A request's place on the device."""

    request: Request
    slot: int
    keys: list[bytes]  # of the pages that it began with
    entries: dict[int, Entry]  # its pages that are in the prefix cache, by column
    offered: int  # its pages up to here have been offered to that cache
    cached: int
    drafter_cached: int
    filling: bool = True  # until its last chunk has been queued, which for a prompt of one token is empty
    ahead: int = 0  # the most tokens that the bursts in flight can add
    rested: bool = False
    freed: range = range(0)  # the columns whose pages its window has left behind
    passed_over: int = 0  # tokens prefilled for other groups while it was filling
    first_length: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.first_length = self.request.length

    @property
    def unfilled(self) -> int:
        """The tokens left to prefill, while it is filling."""
        return self.request.length - 1 - self.cached


class Seats:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._margin = runner, slots_per_round(runner.decoder.drafter)
        self.taken: dict[Request, Seat] = {}  # oldest first
        self.cache = PrefixCache(runner.capacity.pages)
        self._arena = ArenaMap(arena_cells(runner.row_format.vocab_size), BLOCK, cells_of, runner.write_arena)
        self._vectors = ArenaMap[Vectors](
            runner.extras.vector_rows, VECTOR_BLOCK, lambda v: v.values, runner.write_vectors
        )
        self._slots = list(reversed(range(runner.capacity.max_num_seqs)))

    @property
    def full(self) -> bool:
        return not self._slots

    @property
    def pages_in_use(self) -> int:
        return self.cache.in_use + self._own_pages()

    def keys(self, request: Request) -> list[bytes]:
        """The last token to be cached is always run again, since drafters remember their state there."""
        if request.waiting_keys is None:
            length = request.length - 1
            request.waiting_keys = self.cache.with_pinned(request.page_keys(length), request.pinned_keys(length))
        return request.waiting_keys

    def is_being_cached(self, keys: list[bytes]) -> bool:
        """Whether another request is about to cache the first of these pages that is missing."""
        page = len(self.cache.match(keys))
        filling = (seat for seat in self.taken.values() if seat.filling and seat.offered <= page)
        return page < len(keys) and any(seat.keys[page : page + 1] == [keys[page]] for seat in filling)

    def has_pages_for(self, request: Request, keys: list[bytes], without: Sequence[Seat] = ()) -> bool:
        """With a page to spare for each running request, or it would soon be preempted. One alone always fits."""
        found = self.cache.match(keys)
        idle = sum(not entry.users and not entry.pinned for entry in found)
        needed = self._pages(request, request.length) - len(found) + idle
        if window := self._window(request):
            needed = min(needed, window.most_pages)
        staying = len(self.taken) - len(without)
        room = self._free_pages() + self.cache.evictable + self._freed_by(without, found)
        return not staying or needed + staying <= room

    def has_arenas_for(self, request: Request) -> bool:
        """Whether `take` would find room for its grammar and its vectors."""
        if self._arena.enter(request.automaton) is None:
            return False
        self._arena.leave(request.automaton)
        if self._vectors.enter(request.vectors) is None:
            return False
        self._vectors.leave(request.vectors)
        return True

    def take(self, request: Request, keys: list[bytes]) -> Seat | None:
        """None if its grammar or its vectors have to wait for room."""
        if (arena_offset := self._arena.enter(request.automaton)) is None:
            return None
        if (vector_offset := self._vectors.enter(request.vectors)) is None:
            self._arena.leave(request.automaton)
            return None
        entries, runner = self.cache.match(keys), self._runner
        self.cache.use(entries)
        cached = PAGE_SIZE * len(entries)
        seat = Seat(request, self._slots.pop(), keys, dict(enumerate(entries)), len(entries), cached, cached)
        self.taken[request] = seat
        request.waiting_keys = None
        row = runner.row_format.row(request, arena_offset, vector_offset)
        runner.admit(seat.slot, row, [entry.place for entry in entries])
        if entries and runner.decoder.drafter.replays_prefixes:
            runner.catch_up(seat.slot)
        self.slide([seat])
        self.make_room(0)
        return seat

    def slide(self, seats: Iterable[Seat]) -> None:
        """Let go of the pages that no window will show again."""
        spans = []
        for seat in seats:
            if not (window := self._window(seat.request)):
                continue
            behind = range(window.sink_pages, (seat.cached - window.horizon) // PAGE_SIZE)
            if len(behind) > len(seat.freed):
                if seat.drafter_cached < seat.cached:  # a drafter that rests would need them to catch up
                    self._runner.catch_up(seat.slot)
                self.cache.leave([seat.entries.pop(column) for column in list(seat.entries) if column in behind])
                seat.freed = behind
                spans.append((seat.slot, behind.start, behind.stop))
        if spans:
            self._runner.release(spans, ())

    def make_room(self, growth: int) -> bool:
        """Evict cached pages until every row could grow by this many tokens, if that is enough."""
        lacking = -self._free_pages(growth)
        if lacking > self.cache.evictable and len(self.taken) == 1 and growth <= 1:
            _log.warning("A request needs the whole cache, so the pinned prefixes may be evicted.")
            self.cache.unpin_all()
        if lacking > self.cache.evictable:
            return False
        if lacking > 0:
            self._runner.release((), self.cache.evict(lacking))
        return True

    def offer(self, seat: Seat, keys: list[bytes]) -> None:
        """Put the full pages that both the target and the drafter have written into the prefix cache."""
        if seat.freed and seat.offered < seat.freed.stop:
            return  # a page is of no use without those before it
        waits = self._runner.drafter_has_pool and not self._runner.decoder.drafter.replays_prefixes
        full = min(seat.cached, seat.drafter_cached if waits else seat.cached) // PAGE_SIZE
        added = [self.cache.add(key) for key in keys[seat.offered : full]]
        if any(added):
            self._runner.shelve(seat.slot, [NO_PLACE] * seat.offered + [e.place if e else NO_PLACE for e in added])
        seat.entries |= {column: entry for column, entry in enumerate(added, seat.offered) if entry}
        seat.offered += len(added)

    def leave(self, seats: list[Seat], *, keep: bool) -> None:
        """With `keep`, their pages stay in the prefix cache."""
        for seat in seats:
            request = seat.request
            if keep and request.salt is not None and request.error is None:
                keys = request.page_keys(request.length)
                self.offer(seat, keys)
                if request.pin:
                    self.cache.pin(keys)
            self._arena.leave(request.automaton)
            self._vectors.leave(request.vectors)
            self.cache.leave(list(seat.entries.values()))
            if seat.freed:
                self.cache.touch(seat.keys)  # its window left them in the wrong order
            self._slots.append(self.taken.pop(request).slot)
        if seats:
            self._runner.release([(seat.slot, 0, _EVERY_COLUMN) for seat in seats], ())

    def empty_cache(self) -> None:
        self.cache.unpin_all()
        if self.cache.evictable:
            self._runner.release((), self.cache.evict(self.cache.evictable))

    def _free_pages(self, growth: int = 0) -> int:
        return self._runner.capacity.pages - len(self.cache) - self._own_pages(growth)

    def _freed_by(self, seats: Sequence[Seat], kept: list[Entry]) -> int:
        """The pages that would be free or evictable if these left, not counting those that are to be kept."""
        users = collections.Counter(entry for seat in seats for entry in seat.entries.values())
        idle = {entry for entry, count in users.items() if count == entry.users and not entry.pinned}
        return len(idle.difference(kept)) + sum(self._pages_of(seat, 0) - len(seat.entries) for seat in seats)

    def _own_pages(self, growth: int = 0) -> int:
        return sum(self._pages_of(seat, growth) - len(seat.entries) for seat in list(self.taken.values()))

    def _pages_of(self, seat: Seat, growth: int) -> int:
        reach = max(seat.request.length + seat.ahead + growth * (not seat.filling), seat.cached + 1)
        pages, window = self._pages(seat.request, reach) - len(seat.freed), self._window(seat.request)
        return min(pages, window.most_pages) if window and seat.filling else pages

    def _window(self, request: Request) -> Window | None:
        return None if request.keeps_every_page else self._runner.capacity.window

    def _pages(self, request: Request, length: int) -> int:
        return pages_for(min(length, request.limit) + self._margin, PAGE_SIZE)
