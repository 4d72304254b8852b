"""The prefix cache's share of the recurrent layers. A row can resume only where a copy of their state was kept.

Copies are made during a prefill, which stops at a page's edge for each. Such a state has taken in exactly the tokens
of those pages, whatever is later drafted, accepted or cut off by a stop string.
"""

from specjax.engine.executor.runner import Runner
from specjax.engine.scheduler.prefix_cache import Entry, PrefixCache
from specjax.engine.scheduler.sequence import RunningSequence
from specjax.paged_attention.pages import PAGE_SIZE

_EVERY = 4096  # tokens, so that a long prompt which is changed near its end, or preempted, need not start again
_PER_PIN = 2


class Snapshots:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._size = runner.capacity.snapshots
        self._first_slot = runner.capacity.max_num_seqs  # that of handle 0, which no entry has
        self.cache = PrefixCache(self._size)

    def longest_hit(self, keys: list[bytes], *, pinned: bool = False) -> int:
        counts = reversed(range(1, len(keys) + 1))
        return next((count for count in counts if self.cache.has(keys[count - 1], pinned=pinned)), 0)

    def can_pin(self) -> bool:
        """Some must be left for the prompts that are not pinned."""
        return len(self.cache) - self.cache.evictable + _PER_PIN < self._size

    def restore(self, sequence: RunningSequence, shared_pages: int) -> None:
        """Give a new sequence the state after its cached tokens, and plan its own snapshots.

        It has `shared_pages` in common with an earlier prompt, and others are likely to branch there too.
        """
        resumed = sequence.cached // PAGE_SIZE
        if resumed:
            key = sequence.keys[resumed - 1]
            self.cache.touch([key])
            self._runner.copy_state(self._slot(self.cache[key]), sequence.slot)
        last = len(sequence.keys)
        edges = {shared_pages, last, *range(0, last, _EVERY // PAGE_SIZE)}
        if sequence.request.pin:
            edges.add(last - 1)  # the last page's key depends on the token after it
        sequence.snapshots_due = sorted(edge for edge in edges if edge > resumed)

    def is_coming(self, keys: list[bytes], after: int, sequence: RunningSequence) -> bool:
        """Whether that sequence will save a state that is further along these keys."""
        due = (edge for edge in sequence.snapshots_due if after < edge <= len(keys))
        return any(sequence.keys[edge - 1] == keys[edge - 1] for edge in due)

    def offer(self, sequence: RunningSequence) -> None:
        """After each chunk of its prefill."""
        due = sequence.snapshots_due
        if due and due[0] * PAGE_SIZE == sequence.cached:
            edge = due.pop(0)
            self._save(sequence, sequence.keys[edge - 1])
            if sequence.request.pin and edge > len(sequence.keys) - _PER_PIN:
                self.cache.pin([sequence.keys[edge - 1]])

    def empty(self) -> None:
        self.cache = PrefixCache(self._size)

    def _save(self, sequence: RunningSequence, key: bytes) -> None:
        if len(self.cache) == self._size and not self.cache.has(key):
            if not self.cache.evictable:
                return
            self.cache.evict(1)
        if entry := self.cache.add(key):
            self.cache.leave([entry])
            self._runner.copy_state(sequence.slot, self._slot(entry))

    def _slot(self, entry: Entry) -> int:
        return self._first_slot + entry.handle
