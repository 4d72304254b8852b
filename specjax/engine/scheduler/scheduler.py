"""Which requests run when. They join and leave between bursts of the device loop."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence

import jax

from specjax.decode.rows import Status
from specjax.engine.executor.compiler import Program
from specjax.engine.executor.runner import Runner
from specjax.engine.requests.request import Request
from specjax.engine.requests.results import Metrics
from specjax.engine.scheduler import preemption
from specjax.engine.scheduler.bursts import Bursts, InFlightBurst, Plan, burst_seconds
from specjax.engine.scheduler.fairness import FairQueue, Shares
from specjax.engine.scheduler.kv_cache_manager import KVCacheManager
from specjax.engine.scheduler.prefill_throttle import PrefillThrottle
from specjax.engine.scheduler.reply_cache import ReplyCache
from specjax.engine.scheduler.searches import Searches
from specjax.engine.scheduler.sequence import RunningSequence
from specjax.errors import GenerationError


class Scheduler:
    """Only the engine's thread may call it, but for `metrics`."""

    def __init__(self, runner: Runner, throttle: PrefillThrottle | None = None) -> None:
        self.runner = runner
        self._throttle = throttle or PrefillThrottle()
        self.kv_manager = KVCacheManager(runner)
        self.bursts = Bursts(runner)
        self._searches = Searches(runner)
        self._replies = ReplyCache()
        self._waiting = FairQueue[Request]()
        self._totals = Metrics(pages=sum(runner.capacity.pages))

    @property
    def idle(self) -> bool:
        return not (self._waiting or self.kv_manager.running)

    @property
    def requests(self) -> list[Request]:
        return [*self.kv_manager.running, *self._waiting]

    def metrics(self) -> Metrics:
        return dataclasses.replace(
            self._totals,
            running=len(self.kv_manager.running),
            waiting=len(self._waiting),
            pages_in_use=self.kv_manager.pages_in_use,
            pages_cached=self.kv_manager.pages_cached,
        )

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._waiting.add(request, request.params.priority)
        late = [request for request in requests if request.adapter and request.adapter.overwritten]
        for request in late:
            request.error = GenerationError(
                f"The adapter {request.params.lora!r} was unloaded before the request began"
            )
        self._finish(late)

    def cancel(self, requests: Iterable[Request] | None = None) -> None:
        """These requests, or all."""
        requests = self.requests if requests is None else requests
        live = [request for request in requests if not request.done]
        for request in live:
            request.output.end("cancelled")
        self._finish(live)

    def step(self) -> None:
        self._throttle.begin_step()
        self._admit()
        self._make_way()
        self.bursts.compile_first([each for each in self.kv_manager.running.values() if not each.request.search])
        readers = any(request.streaming for request in self.kv_manager.running)
        self._prefill(self.runner.brief_prefill if readers else self.runner.chunk_widths[-1])
        self._score()
        # With nobody reading along, it is faster to fill the batch first.
        if readers or not any(sequence.filling for sequence in self.kv_manager.running.values()):
            self._decode(hurried=readers or bool(self._waiting))
            self._search(hurried=readers or bool(self._waiting))
        else:
            self._pause()
        self._throttle.end_step()

    def clear(self) -> None:
        """Empty the pool. The requests under way keep their tokens, and will cache them again."""
        self._take_in(self.bursts.wait())
        self._preempt(list(self.kv_manager.running.values()), keep=False)
        self.kv_manager.empty_cache()
        self._replies = ReplyCache()

    def restart(self, error: GenerationError | None = None) -> None:
        """Drop the device's state, whatever shape it is in.

        An error ends the requests that were on the device. If none was, or if none has succeeded since the last error,
        the engine is at fault, and it ends those that wait too.
        """
        requests = self.requests
        failed = list(self.kv_manager.running) if self.kv_manager.running and not self._totals.failure else requests
        self.runner.reset()
        self.kv_manager = KVCacheManager(self.runner)
        self._replies = ReplyCache()
        self.bursts.in_flight = None
        self._waiting = FairQueue()
        for request in requests:
            request.waiting_keys = None
            self._waiting.add(request, request.params.priority)
        if error:
            self._totals.failure = str(error)
            for request in failed:
                request.error = error
            self._finish(failed)

    @property
    def _is_full(self) -> bool:
        return self.kv_manager.full or len(self.kv_manager.running) >= self.bursts.most_rows

    def _admit(self) -> None:
        """In fair order, but a request lets others pass while it waits for a prefix or for room for its grammar."""
        if not self._waiting or self._is_full:
            return
        shares = self._shares()
        passed: set[Request] = set()
        while not self._is_full and len(passed) <= self.runner.capacity.max_num_seqs:
            request = next((each for each in self._waiting.in_order(shares) if each not in passed), None)
            if request is None:
                return
            if self.kv_manager.is_being_cached(request):
                passed.add(request)
            elif not self.kv_manager.has_pages_for(request):
                return
            elif self._start(request):
                shares.add(request, preemption.weight(request, self.runner.capacity))
            else:
                passed.add(request)

    def _make_way(self) -> None:
        """Preempt for the requests that wait while others have more than their share."""
        for _ in range(self.runner.capacity.max_num_seqs):
            claim = self._next_claim()
            if claim is None:
                return
            if self.bursts.in_flight:
                self._take_in(self.bursts.wait())  # none can be preempted in flight, and some may have ended
                self._admit()
                continue
            request, leaving = claim
            self._totals.preemptions += len(leaving)
            self._preempt(leaving, keep=True)
            self._start(request)

    def _next_claim(self) -> tuple[Request, list[RunningSequence]] | None:
        if not self._waiting or self.bursts.most_rows < self.runner.capacity.max_num_seqs:
            return None
        kv_manager = self.kv_manager
        capacity = self.runner.capacity
        shares = self._shares()
        for request in itertools.islice(self._waiting.in_order(shares, heads=True), capacity.max_num_seqs + 1):
            leaving = preemption.making_way(request, kv_manager, shares, capacity)
            if not leaving or kv_manager.is_being_cached(request):
                continue
            # One that fits as things are is only waiting for another to go first.
            fits = not kv_manager.full and kv_manager.has_pages_for(request)
            if not fits and kv_manager.has_buffers_for(request):
                return request, leaving
        return None

    def _shares(self) -> Shares[Request]:
        return preemption.shares_of(self.kv_manager, self.runner.capacity)

    def _start(self, request: Request) -> bool:
        if request.recalls and request.salt is not None:
            room = self.runner.capacity.max_model_len - request.length - len(request.prediction)
            request.recalled = self._replies.latest(request.salt, room)
        sequence = self.kv_manager.take(request)
        if sequence is None:
            return False
        self._waiting.discard(request)
        if request.cached_tokens is None:
            request.cached_tokens = sequence.cached
            self._totals.prompt_tokens += len(request.prompt)
            self._totals.cached_tokens += sequence.cached
        return True

    def _prefill(self, budget: int) -> None:
        """Short prompts go first, so that a long one holds up nobody for more than a chunk."""
        runner = self.runner
        encoded = self.kv_manager.encoded
        while budget > 0 and (filling := self._to_prefill):
            # The pages that a window has left may still be cached.
            if any(runner.capacity.layout.windows) and not self.kv_manager.make_room(0):
                return self._pause() if self.bursts.in_flight else self._preempt_for_pages()
            filling = preemption.prefill_order(filling)
            if not encoded.is_ready(filling[0].request):
                cost = encoded.advance(filling[0].request)
                budget -= cost
                self._note_prefill(filling, filling[:1], cost)
                continue
            first = [sequence for sequence in filling[: runner.group_size] if encoded.is_ready(sequence.request)]
            group = list(itertools.takewhile(lambda sequence: sequence.until_stop <= runner.chunk_widths[0], first))
            group = group if 2 * len(group) >= runner.group_size else filling[:1]
            width = runner.chunk_width(group[0].until_stop, budget)
            until = [sequence.cached + min(width, sequence.until_stop) for sequence in group]
            if (
                runner.request_encoder.both_ways or group[0].request.context
            ):  # the rows of a larger group end in this chunk
                until[0] = group[0].outside_blocks(until[0])
                width = next(each for each in runner.chunk_widths if each >= until[0] - group[0].cached)
            runner.prefill([sequence.slot for sequence in group], width, until)
            budget -= width * len(group)
            self._note_prefill(filling, group, width * len(group))
            for sequence, end in zip(group, until, strict=True):
                sequence.cached = sequence.drafter_cached = end
                sequence.filling = sequence.unfilled > 0
                self.kv_manager.offer_chunk(sequence)
                if not sequence.filling:
                    encoded.prefilled(sequence.request)
                if not sequence.filling and sequence.request.length == sequence.request.limit:
                    sequence.request.output.end("length")
            self.kv_manager.slide(group)

    @property
    def _to_prefill(self) -> list[RunningSequence]:
        streams = {sequence.request.group for sequence in self._decoding if sequence.request.streaming}
        filling = (sequence for sequence in self.kv_manager.running.values() if sequence.filling)
        return [sequence for sequence in filling if not self._throttle.holds_back(sequence.request.group, streams)]

    def _note_prefill(self, filling: list[RunningSequence], served: list[RunningSequence], tokens: int) -> None:
        preemption.note_prefill(filling, served, tokens)
        for sequence in served:
            self._throttle.note_prefill(sequence.request.group, tokens // len(served))

    def _score(self) -> None:
        """Give one chunk of scores to a request whose output has ended, and let go of those that need no more."""
        ended = [
            sequence
            for sequence in self.kv_manager.running.values()
            if not sequence.filling and sequence.request.output.finish_reason
        ]
        would_stall = self.runner.compiler.is_deferred(Program("score")) and len(ended) < len(self.kv_manager.running)
        sequence = next((sequence for sequence in ended if sequence.request.unscored), None)
        if sequence and not would_stall:
            self.kv_manager.score_chunk(sequence)
        self._finish([sequence.request for sequence in ended if not sequence.request.unscored])

    @property
    def _decoding(self) -> list[RunningSequence]:
        return [s for s in self.kv_manager.running.values() if not s.filling and not s.request.output.finish_reason]

    def _decode(self, *, hurried: bool) -> None:
        sequences = [sequence for sequence in self._decoding if not sequence.request.search]
        if all(map(self.bursts.may_end, sequences)):
            return self._pause()
        plan = self.bursts.plan(sequences, self._waiting, hurried=hurried)
        compiled = self.bursts.is_compiled(plan)
        if compiled and self._fit(plan):
            self._take_in(self.bursts.launch(sequences, plan))
        elif self.bursts.in_flight:
            self._pause()  # the report may free pages, and compiling must not be timed as a round
        elif not compiled:
            self.bursts.prepare(plan.program)
        else:
            self._preempt_for_pages()

    def _search(self, *, hurried: bool) -> None:
        """The searches get a burst as long as the other requests', once that has ended."""
        sequences = [sequence for sequence in self._decoding if sequence.request.search]
        if not sequences:
            return
        plan = self._searches.plan(sequences, burst_seconds(hurried=hurried))
        if not self._searches.is_compiled(plan.program, may_wait=len(sequences) == len(self.kv_manager.running)):
            return
        self._pause()
        while not self.kv_manager.make_room(plan.steps - 1):
            if plan.steps == 1:
                return self._preempt_for_pages()
            plan.steps //= 2
        self._finish(self._searches.run(plan, self._totals))

    def _fit(self, plan: Plan) -> bool:
        """Shorten a burst until the pool can hold all that it may add. Every row has the pages for one round."""
        while not self.kv_manager.make_room((plan.choice.rounds - 1) * plan.run):
            if plan.choice.rounds == 1:
                return False
            plan.choice.rounds //= 2
        return True

    def _pause(self) -> None:
        """Let the device finish what it has been given."""
        self._take_in(self.bursts.wait())
        jax.block_until_ready(self.runner.last_chunk)

    def _preempt_for_pages(self) -> None:
        self._totals.preemptions += 1
        self._preempt([self.kv_manager.running[self._shares().most_spare()]], keep=True)

    def _preempt(self, sequences: list[RunningSequence], *, keep: bool) -> None:
        try:
            self.kv_manager.leave(sequences, keep=keep)
        finally:  # if the device fails here, a request that has left must still be somewhere
            for sequence in reversed(sequences):
                if sequence.request not in self.kv_manager.running:
                    self._waiting.add(sequence.request, sequence.request.params.priority, first=True)

    def _take_in(self, burst: InFlightBurst | None) -> None:
        if burst is None:
            return
        ended = []
        for index, (sequence, row) in enumerate(zip(burst.sequences, burst.report.rows.tolist(), strict=False)):
            request, output = sequence.request, sequence.request.output
            status, emitted, sequence.drafter_cached = row
            sequence.cached += emitted
            if request.done or output.finish_reason:
                continue
            entries = burst.report.tokens[index, :emitted]
            logprobs = jax.tree.map(operator.itemgetter(index), None if output.logprobs is None else burst.logprobs)
            output.extend(entries[:, 0].tolist(), entries[:, 1:].tolist(), logprobs)
            _conclude(request, Status(status))
            output.count_into(self._totals)
            if request.error or (output.finish_reason and not request.unscored):
                ended.append(request)
            elif output.has_news:
                request.notify(request)
        self._finish(ended)
        running = self.kv_manager.running
        self.kv_manager.slide([each for each in burst.sequences if running.get(each.request) is each])

    def _finish(self, requests: list[Request]) -> None:
        running = self.kv_manager.running
        try:
            self.kv_manager.leave([running[each] for each in requests if each in running], keep=True)
        finally:  # if the device fails here, a request that has left must still be told
            self._report([request for request in requests if request not in running])

    def _report(self, requests: list[Request]) -> None:
        for request in requests:
            self._waiting.discard(request)
            request.output.count_into(self._totals)
            if (request.output.tokens or (request.search and request.search.steps)) and not request.error:
                self._totals.failure = None
                if request.recalls and request.salt is not None:
                    self._replies.add(request.salt, request.output.tokens)
            request.recalled = request.recalled[:0].copy()  # a result may be kept for long
            request.done = True
            request.notify(request)


def _conclude(request: Request, status: Status) -> None:
    """A stop string that came earlier wins over whatever the device met later."""
    output = request.output
    if status in (Status.STOP, Status.LENGTH):
        return output.end("stop" if status == Status.STOP else "length")
    output.settle()
    if status == Status.NON_FINITE and not output.finish_reason:
        request.error = request.dead_end(output.tokens) or GenerationError(
            f"After {len(output.tokens)} tokens, the logits were NaN or infinite, or a logits processor ruled out "
            "every token. Check the weights; if the model runs in float16, try bfloat16 or float32."
        )
    elif status not in (Status.RUNNING, Status.NON_FINITE):
        raise GenerationError(f"A request ended in the unexpected state {status.name}.")
