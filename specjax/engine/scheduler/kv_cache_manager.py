"""Who holds what on the device: slots, the pages of each table, and room for grammars, vectors and media."""

import logging
from collections.abc import Sequence

import jax

from specjax.decode.controls.grammar import cells_of
from specjax.engine.executor.runner import Runner
from specjax.engine.requests.prompts import Vectors
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.block_manager import BlockManager
from specjax.engine.scheduler.buffer_allocator import BLOCK, VECTOR_BLOCK, BufferAllocator, fsm_table_cells
from specjax.engine.scheduler.encoder_cache import EncoderCache
from specjax.engine.scheduler.sequence import RunningSequence
from specjax.engine.scheduler.snapshots import Snapshots
from specjax.paged_attention.pages import PAGE_SIZE

_log = logging.getLogger("specjax")


class KVCacheManager:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.running: dict[Request, RunningSequence] = {}  # oldest first
        self.tables = [BlockManager(runner, table) for table in range(len(runner.capacity.pages))]
        self.snapshots = Snapshots(runner) if runner.capacity.layout.recurrent else None
        self._scored: tuple[RunningSequence, int] | None = None  # whose tokens, and how many, the scoring state has
        self._fsm_table = BufferAllocator(
            fsm_table_cells(runner.request_encoder.vocab_size), BLOCK, cells_of, runner.write_fsm_table
        )
        self._vectors = BufferAllocator[Vectors](
            runner.extras.vector_rows, VECTOR_BLOCK, lambda vectors: vectors.values, runner.write_vectors
        )
        self.encoded = EncoderCache(runner)
        self._slots = list(reversed(range(runner.capacity.max_num_seqs)))

    @property
    def full(self) -> bool:
        return not self._slots

    @property
    def pages_in_use(self) -> int:
        return sum(table.pages_in_use for table in self.tables)

    @property
    def pages_cached(self) -> int:
        return sum(len(table.cache) for table in self.tables)

    def keys(self, request: Request) -> list[bytes]:
        """Of its pages, with those of a pinned prefix in place of its own.

        The last token to be cached is always run again, since drafters remember their state there.
        """
        if request.waiting_keys is None:
            length = request.length - 1
            pinned = self._hit(request, request.pinned_keys(length), pinned=True)
            request.waiting_keys = pinned + request.page_keys(length)[len(pinned) :]
        return request.waiting_keys

    def is_being_cached(self, request: Request) -> bool:
        """Whether another request is about to cache the first of its pages that is missing."""
        keys = self.keys(request)
        if snapshots := self.snapshots:
            resumed = len(self._hit(request, keys))
            if any(snapshots.is_coming(keys, resumed, sequence) for sequence in self.running.values()):
                return True
        page = len(self._cached_pages(request, keys))
        filling = (sequence for sequence in self.running.values() if sequence.filling and sequence.offered <= page)
        return page < len(keys) and any(sequence.keys[page : page + 1] == [keys[page]] for sequence in filling)

    def has_pages_for(self, request: Request, without: Sequence[RunningSequence] = ()) -> bool:
        further = self._beam_slots(request)
        if further and further >= len(self._slots) + sum(1 + len(each.beam_slots) for each in without):
            return False
        hit = self._hit(request, self.keys(request))
        return all(table.has_pages_for(request, hit, without) for table in self.tables)

    def has_buffers_for(self, request: Request) -> bool:
        """Whether `take` would find room for its grammar, its vectors and its media."""
        if not self.encoded.has_room(request) or self._fsm_table.enter(request.automaton) is None:
            return False
        self._fsm_table.leave(request.automaton)
        if self._vectors.enter(request.vectors) is None:
            return False
        self._vectors.leave(request.vectors)
        return True

    def take(self, request: Request) -> RunningSequence | None:
        """None if its grammar, its vectors or its media have to wait for room."""
        runner = self._runner
        if not self.encoded.has_room(request):
            return None
        fsm_table_offset = self._fsm_table.enter(request.automaton)
        if fsm_table_offset is None:
            return None
        vector_offset = self._vectors.enter(request.vectors)
        if vector_offset is None:
            self._fsm_table.leave(request.automaton)
            return None

        keys = self.keys(request)
        hit = self._hit(request, keys)
        cached = PAGE_SIZE * len(hit)
        sequence = RunningSequence(request, self._slots.pop(), keys, len(hit), cached, cached)
        sequence.beam_slots = [self._slots.pop() for _ in range(self._beam_slots(request))]
        self.running[request] = sequence
        if self.snapshots:
            self.snapshots.restore(sequence, len(self._cached_pages(request, keys)))
        request.waiting_keys = None
        row = runner.request_encoder.row(request, fsm_table_offset, vector_offset, self.encoded.enter(request, cached))
        runner.admit(sequence.slot, row, [table.take(sequence, hit) for table in self.tables])
        if hit and runner.speculator.drafter.replays_prefixes:
            runner.catch_up(sequence.slot)
        self.slide([sequence])
        self.make_room(0)
        return sequence

    def slide(self, sequences: Sequence[RunningSequence]) -> None:
        """Let go of the pages that no window will show again, once the drafter and the scores are past them."""
        for table in self.tables:
            behind = [sequence for sequence in sequences if table.has_fallen_behind(sequence)]
            for sequence in behind:
                if table.drafter_reads and sequence.drafter_cached < sequence.cached:
                    self._runner.catch_up(sequence.slot)
                while sequence.request.unscored and sequence.request.unscored.start < sequence.cached:
                    self.score_chunk(sequence)
            table.slide(behind)

    def score_chunk(self, sequence: RunningSequence) -> None:
        """Read the next of the prompt logprobs or raw logits that it asks for."""
        request = sequence.request
        wanted = start = request.unscored.start
        width = self._runner.chunk_widths[0]
        if self.snapshots:
            start = self._scored[1] if self._scored and self._scored[0] is sequence else 0
            self._scored = sequence, start + width
        logits, logprobs = self._runner.score(sequence.slot, start)
        if wanted < start + width:
            scores = jax.device_get((logits if request.wants_logits else None, logprobs))
            logits, logprobs = jax.tree.map(lambda entries: entries[wanted - start :], scores)
            request.add_scores(logits, logprobs, sequence.cached)

    def make_room(self, growth: int) -> bool:
        """Evict cached pages until every row could grow by this many tokens, if that is enough."""
        lacking = {table: -table.free_pages(growth) for table in self.tables}

        def is_short() -> bool:
            return any(count > table.cache.evictable for table, count in lacking.items())

        if is_short() and len(self.running) == 1 and growth <= 1:
            _log.warning("A request needs the whole cache, so the pinned prefixes may be evicted.")
            for table in self.tables:
                table.cache.unpin_all()
            if self.snapshots:
                self.snapshots.cache.unpin_all()
        if is_short():
            return False
        for table, count in lacking.items():
            table.evict(count)
        return True

    def offer_chunk(self, sequence: RunningSequence) -> None:
        """After each chunk of its prefill."""
        self.offer(sequence, sequence.keys)
        if self.snapshots:
            self.snapshots.offer(sequence)

    def offer(self, sequence: RunningSequence, keys: list[bytes]) -> None:
        """Put the full pages that both the target and the drafter have written into the prefix cache."""
        waits = self._runner.drafter_has_pool and not self._runner.speculator.drafter.replays_prefixes
        written = min(sequence.cached, sequence.drafter_cached) if waits else sequence.cached
        columns = range(sequence.offered, min(written // PAGE_SIZE, len(keys)))
        for table in self.tables:
            table.offer(sequence, keys, columns)
        sequence.offered += len(columns)

    def leave(self, sequences: list[RunningSequence], *, keep: bool) -> None:
        """With `keep`, their pages stay in the prefix cache."""
        for sequence in sequences:
            request = sequence.request
            if keep and request.salt is not None and request.error is None:
                self.offer(sequence, request.page_keys(request.length))
            self._fsm_table.leave(request.automaton)
            self._vectors.leave(request.vectors)
            self.encoded.leave(request)
            self._slots += [*sequence.beam_slots, self.running.pop(request).slot]
            if sequence.has_forked:
                self._runner.end_search(sequence.slot)
        for table in self.tables:
            table.leave(sequences)

    def empty_cache(self) -> None:
        self.encoded.empty()
        if self.snapshots:
            self.snapshots.empty()
        for table in self.tables:
            table.cache.unpin_all()
            table.evict(table.cache.evictable)

    def unpin(self, keys: list[bytes]) -> None:
        for table in self.tables:
            table.cache.unpin(keys)
        if self.snapshots:
            self.snapshots.cache.unpin(keys)

    def _beam_slots(self, request: Request) -> int:
        """Beside its own."""
        return request.search.width - 1 if request.search and self.snapshots else 0

    def _hit(self, request: Request, keys: list[bytes], *, pinned: bool = False) -> list[bytes]:
        """The first keys, as many as every layer can resume after."""
        keys = self._cached_pages(request, keys, pinned=pinned)
        return keys[: self.snapshots.longest_hit(keys, pinned=pinned)] if self.snapshots else keys

    def _cached_pages(self, request: Request, keys: list[bytes], *, pinned: bool = False) -> list[bytes]:
        for table in self.tables:  # only the last can have a window, and the others resume anywhere within their hit
            keys = keys[: table.longest_hit(request, keys, pinned=pinned)]
        return keys
