"""Who holds what on the device: slots, pages, cached prefixes and room for grammars.

The host counts the most pages that each row can come to hold before its next report, so no row ever runs out.
"""

import dataclasses
import logging

from specjax.decode.state import slots_per_round
from specjax.engine.arena import ArenaMap, arena_cells
from specjax.engine.prefix_cache import NO_PLACE, Entry, PrefixCache, page_keys
from specjax.engine.request import Request
from specjax.engine.runner import Runner
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_log = logging.getLogger("specjax")


@dataclasses.dataclass(eq=False)
class Seat:
    """A request's place on the device."""

    request: Request
    slot: int
    keys: list[bytes]  # of the pages that it began with
    entries: list[Entry]  # its pages that are in the prefix cache
    offered: int  # its pages up to here have been offered to that cache
    cached: int
    drafter_cached: int
    filling: bool = True  # until its last chunk has been queued, which for a prompt of one token is empty
    ahead: int = 0  # the most tokens that the bursts in flight can add
    rested: bool = False

    @property
    def unfilled(self) -> int:
        """The tokens left to prefill, while it is filling."""
        return self.request.length - 1 - self.cached


class Seats:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._margin = runner, slots_per_round(runner.decoder.drafter)
        self.taken: dict[Request, Seat] = {}  # oldest first
        self.cache = PrefixCache(runner.capacity.pages)
        self._arena = ArenaMap(arena_cells(runner.row_format.vocab_size), runner.write_arena)
        self._slots = list(reversed(range(runner.capacity.max_num_seqs)))

    @property
    def full(self) -> bool:
        return not self._slots

    @property
    def pages_in_use(self) -> int:
        return self.cache.in_use + self._own_pages()

    def keys(self, request: Request) -> list[bytes]:
        """The last token to be cached is always run again, since drafters remember their state there."""
        return [] if request.salt is None else page_keys(request.tokens[:-1], request.salt)

    def is_being_cached(self, keys: list[bytes]) -> bool:
        """Whether another request is about to cache the first of these pages that is missing."""
        page = len(self.cache.match(keys))
        filling = (seat for seat in self.taken.values() if seat.filling and seat.offered <= page)
        return page < len(keys) and any(seat.keys[page : page + 1] == [keys[page]] for seat in filling)

    def has_pages_for(self, request: Request, keys: list[bytes]) -> bool:
        """With a page to spare for each running request, or it would soon be preempted. One alone always fits."""
        found = self.cache.match(keys)
        idle = sum(not entry.users and not entry.pinned for entry in found)
        needed = self._pages(request, request.length) - len(found) + idle + len(self.taken)
        return not self.taken or needed <= self._free_pages() + self.cache.evictable

    def take(self, request: Request, keys: list[bytes]) -> Seat | None:
        """None if its grammar has to wait for room."""
        offset = self._arena.enter(request.automaton) if request.automaton else 0
        if offset is None:
            return None
        entries = self.cache.match(keys)
        self.cache.use(entries)
        cached = PAGE_SIZE * len(entries)
        seat = Seat(request, self._slots.pop(), keys, entries, len(entries), cached, cached)
        self.taken[request] = seat
        self.make_room(0)
        self._runner.admit(seat.slot, self._runner.row_format.row(request, offset), [entry.place for entry in entries])
        if entries and self._runner.decoder.drafter.replays_prefixes:
            self._runner.catch_up(seat.slot)
        return seat

    def make_room(self, growth: int) -> bool:
        """Evict cached pages until every row could grow by this many tokens, if that is enough."""
        lacking = -self._free_pages(growth)
        if lacking > self.cache.evictable and len(self.taken) == 1 and growth <= 1:
            _log.warning("A request needs the whole cache, so the pinned prefixes may be evicted.")
            self.cache.unpin_all()
        if lacking > self.cache.evictable:
            return False
        if lacking > 0:
            self._runner.release(places=self.cache.evict(lacking))
        return True

    def offer(self, seat: Seat, keys: list[bytes]) -> None:
        """Put the full pages that both the target and the drafter have written into the prefix cache."""
        waits = self._runner.drafter_has_pool and not self._runner.decoder.drafter.replays_prefixes
        full = min(seat.cached, seat.drafter_cached if waits else seat.cached) // PAGE_SIZE
        added = [self.cache.add(key) for key in keys[seat.offered : full]]
        if any(added):
            self._runner.shelve(seat.slot, [NO_PLACE] * seat.offered + [e.place if e else NO_PLACE for e in added])
        seat.entries += filter(None, added)
        seat.offered += len(added)

    def leave(self, seats: list[Seat], *, keep: bool) -> None:
        """With `keep`, their pages stay in the prefix cache."""
        for seat in seats:
            request = seat.request
            if keep and request.salt is not None and request.error is None:
                keys = page_keys(request.tokens, request.salt)
                self.offer(seat, keys)
                if request.pin:
                    self.cache.pin(keys)
            if request.automaton:
                self._arena.leave(request.automaton)
            self.cache.leave(seat.entries)
            self._slots.append(self.taken.pop(request).slot)
        if seats:
            self._runner.release([seat.slot for seat in seats])

    def empty_cache(self) -> None:
        self.cache.unpin_all()
        if self.cache.evictable:
            self._runner.release(places=self.cache.evict(self.cache.evictable))

    def _free_pages(self, growth: int = 0) -> int:
        return self._runner.capacity.pages - len(self.cache) - self._own_pages(growth)

    def _own_pages(self, growth: int = 0) -> int:
        seats = list(self.taken.values())
        reach = (seat.request.length + seat.ahead + growth * (not seat.filling) for seat in seats)
        return sum(
            self._pages(seat.request, max(length, seat.cached + 1)) - len(seat.entries)
            for seat, length in zip(seats, reach, strict=True)
        )

    def _pages(self, request: Request, length: int) -> int:
        return pages_for(min(length, request.limit) + self._margin, PAGE_SIZE)
