"""The host's count of the pages of one page table, and that table's share of the prefix cache.

It counts the most pages that each row can come to hold before its next report, so no row ever runs out.
"""

import collections
import dataclasses
from collections.abc import Sequence

from specjax.decode.state import slots_per_round
from specjax.engine.executor.runner import Runner
from specjax.engine.requests.beam_pages import prompt_pages
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.prefix_cache import NO_HANDLE, Entry, PrefixCache
from specjax.engine.scheduler.sequence import RunningSequence
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_EVERY_COLUMN = 2**31 - 1


@dataclasses.dataclass
class _Holding:
    entries: dict[int, Entry]  # a sequence's pages that are in the prefix cache, by column
    freed: range  # the columns whose pages its window has left behind


class BlockManager:
    def __init__(self, runner: Runner, table: int) -> None:
        drafter = runner.speculator.drafter
        self._runner = runner
        self._table = table
        self._size = runner.capacity.pages[table]
        self._most_pages = runner.capacity.most_pages[table]
        self._window = runner.capacity.layout.windows[table]
        self._margin = slots_per_round(drafter)
        self._holdings: dict[RunningSequence, _Holding] = {}
        self.cache = PrefixCache(self._size)
        self.drafter_reads = table == 0 or not runner.drafter_has_pool
        # Whether the drafter goes through a cached prefix again from its start, whatever the window.
        self._replayed = self.drafter_reads and runner.drafter_remembers and drafter.replays_prefixes

    @property
    def pages_in_use(self) -> int:
        return self.cache.in_use + self._own_pages()

    def longest_hit(self, request: Request, keys: list[bytes], *, pinned: bool = False) -> int:
        """The most of these pages after which it can resume. A window needs only its sinks and its last ones."""
        if self._window is None:
            missing = (column for column, key in enumerate(keys) if not self.cache.has(key, pinned=pinned))
            return next(missing, len(keys))
        count = len(keys)
        column = count - 1
        while column >= 0:
            unread = self._unread(request, count)
            if column in unread:
                column = unread.start
            elif not self.cache.has(keys[column], pinned=pinned):
                count = column
            column -= 1
        return count

    def has_pages_for(self, request: Request, hit: list[bytes], without: Sequence[RunningSequence]) -> bool:
        """With a page to spare for each running request, or it would soon be preempted. One alone always fits."""
        found = list(self._found(request, hit).values())
        idle = sum(not entry.users and not entry.pinned for entry in found)
        needed = min(self._pages(request, request.length) - len(hit) + idle, self._most_pages)
        if request.search:
            needed += request.search.pages(self._window) - 1  # its first beam takes over the prompt's last page
        staying = len(self._holdings) - len(without)
        room = self.free_pages() + self.cache.evictable + self._freed_by(without, found)
        return not staying or needed + staying <= room

    def can_pin(self, length: int) -> bool:
        return not self._replayed or pages_for(length + self._margin, PAGE_SIZE) <= self._size

    def take(self, sequence: RunningSequence, hit: list[bytes]) -> list[int]:
        """Begin to count a sequence. Return the handle of each of its first columns."""
        entries = self._found(sequence.request, hit)
        self.cache.use(entries.values())
        self._holdings[sequence] = _Holding(entries, self._unread(sequence.request, len(hit)))
        return [entries[column].handle if column in entries else NO_HANDLE for column in range(len(hit))]

    def has_fallen_behind(self, sequence: RunningSequence) -> bool:
        """Whether it holds pages that its window will not show again."""
        return len(self._behind(sequence.cached)) > len(self._holdings[sequence].freed)

    def slide(self, sequences: Sequence[RunningSequence]) -> None:
        spans = []
        for sequence in sequences:
            holding = self._holdings[sequence]
            holding.freed = self._behind(sequence.cached)
            left = [column for column in holding.entries if column in holding.freed]
            self.cache.leave([holding.entries.pop(column) for column in left])
            spans.append((sequence.slot, holding.freed.start, holding.freed.stop))
        if spans:
            self._runner.release(self._table, spans, ())

    def offer(self, sequence: RunningSequence, keys: list[bytes], columns: range) -> None:
        """Put the pages that it still holds in these columns into the prefix cache."""
        holding = self._holdings[sequence]
        handles = [NO_HANDLE] * columns.stop
        for column in columns:
            entry = None if column in holding.freed else self.cache.add(keys[column])
            if entry is not None:
                holding.entries[column] = entry
                handles[column] = entry.handle
        if any(handle != NO_HANDLE for handle in handles):
            self._runner.cache_pages(self._table, sequence.slot, handles)
        if sequence.request.pin:
            # The last page's key depends on the token after it, so a prompt may match all pages but that one.
            unread = self._unread(sequence.request, len(keys) - 1)
            self.cache.pin(key for column, key in enumerate(keys) if column not in unread)

    def leave(self, sequences: Sequence[RunningSequence]) -> None:
        for sequence in sequences:
            holding = self._holdings.pop(sequence)
            self.cache.leave(list(holding.entries.values()))
            if holding.freed and self._replayed:
                self.cache.touch(sequence.keys)  # the first pages must outlast the later ones
        if sequences:
            self._runner.release(self._table, [(sequence.slot, 0, _EVERY_COLUMN) for sequence in sequences], ())

    def evict(self, count: int) -> None:
        if count > 0:
            self._runner.release(self._table, (), self.cache.evict(count))

    def free_pages(self, growth: int = 0) -> int:
        """Once every row has grown by this many tokens."""
        return self._size - len(self.cache) - self._own_pages(growth)

    def _behind(self, position: int) -> range:
        return range(0) if self._window is None else self._window.behind(position, PAGE_SIZE)

    def _unread(self, request: Request, count: int) -> range:
        """The columns that a request never reads if it resumes after `count` pages."""
        if self._replayed:
            return range(0)
        position = count * PAGE_SIZE
        unscored = request.unscored
        return self._behind(min(position, unscored.start) if unscored else position)

    def _found(self, request: Request, hit: list[bytes]) -> dict[int, Entry]:
        unread = self._unread(request, len(hit))
        return {column: self.cache[key] for column, key in enumerate(hit) if column not in unread}

    def _freed_by(self, sequences: Sequence[RunningSequence], kept: list[Entry]) -> int:
        """The pages that would be free or evictable if these left, not counting those that are to be kept."""
        users = collections.Counter(entry for each in sequences for entry in self._holdings[each].entries.values())
        idle = {entry for entry, count in users.items() if count == entry.users and not entry.pinned}
        return len(idle.difference(kept)) + sum(self._own(each, self._holdings[each], 0) for each in sequences)

    def _own_pages(self, growth: int = 0) -> int:
        holdings = list(self._holdings.items())  # a copy, as other threads ask for metrics
        return sum(self._own(sequence, holding, growth) for sequence, holding in holdings)

    def _own(self, sequence: RunningSequence, holding: _Holding, growth: int) -> int:
        """Its pages that are not in the prefix cache."""
        if search := sequence.request.search:
            length = sequence.request.length
            pages = prompt_pages(length, self._window) + search.pages(self._window, 0 if sequence.filling else growth)
            if sequence.filling:
                pages = max(pages, min(pages_for(length, PAGE_SIZE) - len(holding.freed), self._most_pages))
            return pages - len(holding.entries)
        length = sequence.request.length + sequence.ahead + (0 if sequence.filling else growth)
        pages = self._pages(sequence.request, max(length, sequence.cached + 1)) - len(holding.freed)
        if sequence.filling:
            pages = min(pages, self._most_pages)
        return pages - len(holding.entries)

    def _pages(self, request: Request, length: int) -> int:
        return pages_for(min(length, request.limit) + self._margin, PAGE_SIZE)
