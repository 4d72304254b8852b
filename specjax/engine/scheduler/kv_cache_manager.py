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
from specjax.engine.scheduler.buffer_allocator import BLOCK, VECTOR_BLOCK, BufferAllocator, cells_of, fsm_table_cells
from specjax.engine.scheduler.prefix_cache import NO_HANDLE, Entry, PrefixCache
from specjax.engine.setup.capacity import Window
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_EVERY_COLUMN = 2**31 - 1

_log = logging.getLogger("specjax")


@dataclasses.dataclass(eq=False)
class RunningSequence:
    """A request's handle on the device."""

    request: Request
    slot: int
    keys: list[bytes]  # of the pages that it began with
    entries: dict[int, Entry]  # its pages that are in the prefix cache, by column
    offered: int  # its pages up to here have been offered to that cache
    cached: int
    drafter_cached: int
    filling: bool = True  # until its last chunk has been queued, which for a prompt of one token is empty
    ahead: int = 0  # the most tokens that the bursts in flight can add
    drafter_paused: bool = False
    freed: range = range(0)  # the columns whose pages its window has left behind
    passed_over: int = 0  # tokens prefilled for other groups while it was filling
    first_length: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.first_length = self.request.length

    @property
    def unfilled(self) -> int:
        """The tokens left to prefill, while it is filling."""
        return self.request.length - 1 - self.cached


class KVCacheManager:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._margin = runner, slots_per_round(runner.speculator.drafter)
        self.running: dict[Request, RunningSequence] = {}  # oldest first
        self.cache = PrefixCache(runner.capacity.pages)
        self._fsm_table = BufferAllocator(
            fsm_table_cells(runner.request_encoder.vocab_size), BLOCK, cells_of, runner.write_fsm_table
        )
        self._vectors = BufferAllocator[Vectors](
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
        filling = (sequence for sequence in self.running.values() if sequence.filling and sequence.offered <= page)
        return page < len(keys) and any(sequence.keys[page : page + 1] == [keys[page]] for sequence in filling)

    def has_pages_for(self, request: Request, keys: list[bytes], without: Sequence[RunningSequence] = ()) -> bool:
        """With a page to spare for each running request, or it would soon be preempted. One alone always fits."""
        found = self.cache.match(keys)
        idle = sum(not entry.users and not entry.pinned for entry in found)
        needed = self._pages(request, request.length) - len(found) + idle
        if window := self._window(request):
            needed = min(needed, window.most_pages)
        staying = len(self.running) - len(without)
        room = self._free_pages() + self.cache.evictable + self._freed_by(without, found)
        return not staying or needed + staying <= room

    def has_buffers_for(self, request: Request) -> bool:
        """Whether `take` would find room for its grammar and its vectors."""
        if self._fsm_table.enter(request.automaton) is None:
            return False
        self._fsm_table.leave(request.automaton)
        if self._vectors.enter(request.vectors) is None:
            return False
        self._vectors.leave(request.vectors)
        return True

    def take(self, request: Request, keys: list[bytes]) -> RunningSequence | None:
        """None if its grammar or its vectors have to wait for room."""
        if (fsm_table_offset := self._fsm_table.enter(request.automaton)) is None:
            return None
        if (vector_offset := self._vectors.enter(request.vectors)) is None:
            self._fsm_table.leave(request.automaton)
            return None
        entries, runner = self.cache.match(keys), self._runner
        self.cache.use(entries)
        cached = PAGE_SIZE * len(entries)
        sequence = RunningSequence(
            request, self._slots.pop(), keys, dict(enumerate(entries)), len(entries), cached, cached
        )
        self.running[request] = sequence
        request.waiting_keys = None
        row = runner.request_encoder.row(request, fsm_table_offset, vector_offset)
        runner.admit(sequence.slot, row, [entry.handle for entry in entries])
        if entries and runner.speculator.drafter.replays_prefixes:
            runner.catch_up(sequence.slot)
        self.slide([sequence])
        self.make_room(0)
        return sequence

    def slide(self, sequences: Iterable[RunningSequence]) -> None:
        """Let go of the pages that no window will show again."""
        spans = []
        for sequence in sequences:
            if not (window := self._window(sequence.request)):
                continue
            behind = range(window.sink_pages, (sequence.cached - window.horizon) // PAGE_SIZE)
            if len(behind) > len(sequence.freed):
                if sequence.drafter_cached < sequence.cached:  # a drafter that rests would need them to catch up
                    self._runner.catch_up(sequence.slot)
                self.cache.leave(
                    [sequence.entries.pop(column) for column in list(sequence.entries) if column in behind]
                )
                sequence.freed = behind
                spans.append((sequence.slot, behind.start, behind.stop))
        if spans:
            self._runner.release(spans, ())

    def make_room(self, growth: int) -> bool:
        """Evict cached pages until every row could grow by this many tokens, if that is enough."""
        lacking = -self._free_pages(growth)
        if lacking > self.cache.evictable and len(self.running) == 1 and growth <= 1:
            _log.warning("A request needs the whole cache, so the pinned prefixes may be evicted.")
            self.cache.unpin_all()
        if lacking > self.cache.evictable:
            return False
        if lacking > 0:
            self._runner.release((), self.cache.evict(lacking))
        return True

    def offer(self, sequence: RunningSequence, keys: list[bytes]) -> None:
        """Put the full pages that both the target and the drafter have written into the prefix cache."""
        if sequence.freed and sequence.offered < sequence.freed.stop:
            return  # a page is of no use without those before it
        waits = self._runner.drafter_has_pool and not self._runner.speculator.drafter.replays_prefixes
        full = min(sequence.cached, sequence.drafter_cached if waits else sequence.cached) // PAGE_SIZE
        added = [self.cache.add(key) for key in keys[sequence.offered : full]]
        if any(added):
            self._runner.cache_pages(
                sequence.slot, [NO_HANDLE] * sequence.offered + [e.handle if e else NO_HANDLE for e in added]
            )
        sequence.entries |= {column: entry for column, entry in enumerate(added, sequence.offered) if entry}
        sequence.offered += len(added)

    def leave(self, sequences: list[RunningSequence], *, keep: bool) -> None:
        """With `keep`, their pages stay in the prefix cache."""
        for sequence in sequences:
            request = sequence.request
            if keep and request.salt is not None and request.error is None:
                keys = request.page_keys(request.length)
                self.offer(sequence, keys)
                if request.pin:
                    self.cache.pin(keys)
            self._fsm_table.leave(request.automaton)
            self._vectors.leave(request.vectors)
            self.cache.leave(list(sequence.entries.values()))
            if sequence.freed:
                self.cache.touch(sequence.keys)  # its window left them in the wrong order
            self._slots.append(self.running.pop(request).slot)
        if sequences:
            self._runner.release([(sequence.slot, 0, _EVERY_COLUMN) for sequence in sequences], ())

    def empty_cache(self) -> None:
        self.cache.unpin_all()
        if self.cache.evictable:
            self._runner.release((), self.cache.evict(self.cache.evictable))

    def _free_pages(self, growth: int = 0) -> int:
        return self._runner.capacity.pages - len(self.cache) - self._own_pages(growth)

    def _freed_by(self, sequences: Sequence[RunningSequence], kept: list[Entry]) -> int:
        """The pages that would be free or evictable if these left, not counting those that are to be kept."""
        users = collections.Counter(entry for sequence in sequences for entry in sequence.entries.values())
        idle = {entry for entry, count in users.items() if count == entry.users and not entry.pinned}
        return len(idle.difference(kept)) + sum(
            self._pages_of(sequence, 0) - len(sequence.entries) for sequence in sequences
        )

    def _own_pages(self, growth: int = 0) -> int:
        return sum(self._pages_of(sequence, growth) - len(sequence.entries) for sequence in list(self.running.values()))

    def _pages_of(self, sequence: RunningSequence, growth: int) -> int:
        reach = max(sequence.request.length + sequence.ahead + growth * (not sequence.filling), sequence.cached + 1)
        pages, window = self._pages(sequence.request, reach) - len(sequence.freed), self._window(sequence.request)
        return min(pages, window.most_pages) if window and sequence.filling else pages

    def _window(self, request: Request) -> Window | None:
        return None if request.keeps_every_page else self._runner.capacity.window

    def _pages(self, request: Request, length: int) -> int:
        return pages_for(min(length, request.limit) + self._margin, PAGE_SIZE)
