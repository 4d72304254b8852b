"""Which requests run when. They join and leave between bursts of the device loop."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence

import jax

from specjax.decode.rows import Status
from specjax.engine.executor.runner import Runner
from specjax.engine.requests.request import Request
from specjax.engine.requests.results import Metrics
from specjax.engine.scheduler import preemption as turns
from specjax.engine.scheduler.bursts import Bursts, Flight, Plan
from specjax.engine.scheduler.fairness import FairQueue, Shares
from specjax.engine.scheduler.kv_cache_manager import Seat, Seats
from specjax.errors import GenerationError


class Scheduler:
    """Only the engine's thread may call it, but for `metrics`."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.seats, self.bursts = runner, Seats(runner), Bursts(runner)
        self._waiting = FairQueue[Request]()
        self._totals = Metrics(pages=runner.capacity.pages)

    @property
    def idle(self) -> bool:
        return not (self._waiting or self.seats.taken)

    @property
    def requests(self) -> list[Request]:
        return [*self.seats.taken, *self._waiting]

    def metrics(self) -> Metrics:
        seats = self.seats
        pages = {"pages_in_use": seats.pages_in_use, "pages_cached": len(seats.cache)}
        return dataclasses.replace(self._totals, running=len(seats.taken), waiting=len(self._waiting), **pages)  # type: ignore[arg-type]

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._waiting.add(request)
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
        self._admit()
        self._make_way()
        readers = any(request.streaming for request in self.seats.taken)
        self._prefill(self.runner.brief_prefill if readers else self.runner.chunk_widths[-1])
        self._score()
        # With nobody reading along, it is faster to fill the batch first.
        if readers or not any(seat.filling for seat in self.seats.taken.values()):
            self._decode(hurried=readers or bool(self._waiting))
        else:
            self._pause()

    def clear(self) -> None:
        """Empty the pool. The requests under way keep their tokens, and will cache them again."""
        self._take_in(self.bursts.land())
        self._preempt(list(self.seats.taken.values()), keep=False)
        self.seats.empty_cache()

    def restart(self, error: GenerationError | None = None) -> None:
        """Drop the device's state, whatever shape it is in.

        An error ends the requests that were on the device. If none was, or if none has succeeded since the last error,
        the engine is at fault, and it ends those that wait too.
        """
        requests = self.requests
        failed = list(self.seats.taken) if self.seats.taken and not self._totals.failure else requests
        self.runner.reset()
        self.seats, self.bursts.flight = Seats(self.runner), None
        self._waiting = FairQueue()
        for request in requests:
            request.waiting_keys = None
            self._waiting.add(request)
        if error:
            self._totals.failure = str(error)
            for request in failed:
                request.error = error
            self._finish(failed)

    def _admit(self) -> None:
        """In fair order, but a request lets others pass while it waits for a prefix or for room for its grammar."""
        if self.seats.full or not self._waiting:
            return
        shares = self._shares()
        passed: set[Request] = set()
        while not self.seats.full and len(passed) <= self.runner.capacity.max_num_seqs:
            request = next((each for each in self._waiting.in_order(shares) if each not in passed), None)
            if request is None:
                return
            keys = self.seats.keys(request)
            if self.seats.is_being_cached(keys):
                passed.add(request)
            elif not self.seats.has_pages_for(request, keys):
                return
            elif self._seat(request):
                shares.add(request, turns.weight(request, self.runner.capacity))
            else:
                passed.add(request)

    def _make_way(self) -> None:
        """Preempt for the requests that wait while others have more than their share."""
        for _ in range(self.runner.capacity.max_num_seqs):
            claim = self._next_claim()
            if claim is None:
                return
            if self.bursts.flight:
                self._take_in(self.bursts.land())  # no seat can be emptied in flight, and some may have come free
                self._admit()
                continue
            request, leaving = claim
            self._totals.preemptions += len(leaving)
            self._preempt(leaving, keep=True)
            self._seat(request)

    def _next_claim(self) -> tuple[Request, list[Seat]] | None:
        if not self._waiting:
            return None
        seats = self.seats
        capacity = self.runner.capacity
        shares = self._shares()
        for request in itertools.islice(self._waiting.in_order(shares, heads=True), capacity.max_num_seqs + 1):
            leaving = turns.making_way(request, seats, shares, capacity)
            if not leaving or seats.is_being_cached(seats.keys(request)):
                continue
            # One that fits as things are is only waiting for another to go first.
            fits = not seats.full and seats.has_pages_for(request, seats.keys(request))
            if not fits and seats.has_arenas_for(request):
                return request, leaving
        return None

    def _shares(self) -> Shares[Request]:
        return turns.shares_of(self.seats, self.runner.capacity)

    def _seat(self, request: Request) -> bool:
        seat = self.seats.take(request, self.seats.keys(request))
        if seat is None:
            return False
        self._waiting.discard(request)
        if request.cached_tokens is None:
            request.cached_tokens = seat.cached
            self._totals.prompt_tokens += len(request.prompt)
            self._totals.cached_tokens += seat.cached
        return True

    def _prefill(self, budget: int) -> None:
        """Short prompts go first, so that a long one holds up nobody for more than a chunk."""
        runner = self.runner
        while budget > 0 and (filling := [seat for seat in self.seats.taken.values() if seat.filling]):
            if runner.capacity.window and not self.seats.make_room(0):  # pages that a window left may not be free
                return self._pause() if self.bursts.flight else self._preempt_for_pages()
            filling = turns.prefill_order(filling)
            first = filling[: runner.group_size]
            group = list(itertools.takewhile(lambda seat: seat.unfilled <= runner.chunk_widths[0], first))
            group = group if 2 * len(group) >= runner.group_size else filling[:1]
            width = runner.chunk_width(group[0].unfilled, budget)
            runner.prefill([seat.slot for seat in group], width)
            budget -= width * len(group)
            turns.note_prefill(filling, group, width * len(group))
            for seat in group:
                seat.cached = seat.drafter_cached = seat.cached + min(width, seat.unfilled)
                seat.filling = seat.unfilled > 0
                self.seats.offer(seat, seat.keys)
                if not seat.filling and seat.request.length == seat.request.limit:
                    seat.request.output.end("length")
            self.seats.slide(group)

    def _score(self) -> None:
        """Give one chunk of scores to a request whose output has ended, and let go of those that need no more."""
        ended = [seat for seat in self.seats.taken.values() if not seat.filling and seat.request.output.finish_reason]
        if seat := next((seat for seat in ended if seat.request.unscored), None):
            logits, logprobs = self.runner.score(seat.slot, seat.request.unscored.start)
            seat.request.add_scores(*jax.device_get((logits if seat.request.wants_logits else None, logprobs)))
        self._finish([seat.request for seat in ended if not seat.request.unscored])

    def _decode(self, *, hurried: bool) -> None:
        seats = [s for s in self.seats.taken.values() if not s.filling and not s.request.output.finish_reason]
        if not seats or all(seat.ahead >= seat.request.limit - seat.request.length for seat in seats):
            return self._pause()  # the burst in flight may well be their last
        plan = self.bursts.plan(seats, hurried=hurried)
        compiled = self.bursts.is_compiled(plan)
        if compiled and self._fit(plan):
            self._take_in(self.bursts.launch(seats, plan))
        elif self.bursts.flight:
            self._pause()  # the report may free pages, and compiling must not be timed as a round
        elif not compiled:
            self.bursts.prepare(plan.pacer, plan.bucket, plan.gear)
        else:
            self._preempt_for_pages()

    def _fit(self, plan: Plan) -> bool:
        """Shorten a burst until the pool can hold all that it may add. Every row has the pages for one round."""
        while not self.seats.make_room((plan.rounds - 1) * plan.run):
            if plan.rounds == 1:
                return False
            plan.rounds //= 2
        return True

    def _pause(self) -> None:
        """Let the device finish what it has been given."""
        self._take_in(self.bursts.land())
        jax.block_until_ready(self.runner.last_chunk)

    def _preempt_for_pages(self) -> None:
        self._totals.preemptions += 1
        self._preempt([self.seats.taken[self._shares().most_spare()]], keep=True)

    def _preempt(self, seats: list[Seat], *, keep: bool) -> None:
        self.seats.leave(seats, keep=keep)
        for seat in reversed(seats):
            self._waiting.add(seat.request, first=True)

    def _take_in(self, flight: Flight | None) -> None:
        if flight is None:
            return
        ended = []
        for index, (seat, row) in enumerate(zip(flight.seats, flight.report.rows.tolist(), strict=False)):
            request, output = seat.request, seat.request.output
            status, emitted, seat.drafter_cached = row
            seat.cached += emitted
            if request.done or output.finish_reason:
                continue
            entries = flight.report.tokens[index, :emitted]
            logprobs = jax.tree.map(operator.itemgetter(index), None if output.logprobs is None else flight.logprobs)
            output.extend(entries[:, 0].tolist(), entries[:, 1:].tolist(), logprobs)
            _conclude(request, Status(status))
            if request.error or (output.finish_reason and not request.unscored):
                ended.append(request)
            elif output.has_news:
                request.notify(request)
        self._finish(ended)
        self.seats.slide(seat for seat in flight.seats if self.seats.taken.get(seat.request) is seat)

    def _finish(self, requests: list[Request]) -> None:
        self.seats.leave([self.seats.taken[each] for each in requests if each in self.seats.taken], keep=True)
        for request in requests:
            self._waiting.discard(request)
            stats, totals = request.output.stats, self._totals
            totals.generated_tokens += len(request.output.tokens)
            totals.rounds, totals.drafted = totals.rounds + stats.rounds, totals.drafted + stats.drafted
            totals.accepted += stats.accepted
            if stats.rounds and not request.error:
                totals.failure = None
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
