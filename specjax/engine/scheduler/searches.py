"""Runs the beam searches, in bursts of their own between those of the other requests."""

import concurrent.futures
import dataclasses
import itertools
import operator
import time
import weakref
from collections.abc import Sequence

import jax
import numpy as np

from specjax.decode.beam.search import MOST_STEPS
from specjax.decode.rows import Status
from specjax.engine.executor import beams
from specjax.engine.executor.compiler import Program
from specjax.engine.executor.runner import Runner
from specjax.engine.executor.transfer import SearchReport
from specjax.engine.params.limits import MAX_BEAM_WIDTH
from specjax.engine.requests.beams import BeamSearch
from specjax.engine.requests.request import Request
from specjax.engine.requests.results import Metrics
from specjax.engine.scheduler.sequence import RunningSequence
from specjax.errors import GenerationError

_BEAMS_PER_SLOT = 4  # in one pass, on average
_FIRST_STEPS = 2  # of a program that has not been timed
_POLL_SECONDS = 0.02


@dataclasses.dataclass
class SearchPlan:
    sequences: list[RunningSequence]
    program: Program
    steps: int


class Searches:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._turns = weakref.WeakKeyDictionary[RunningSequence, int]()
        self._clock = itertools.count(1)
        self._step_seconds: dict[Program, float] = {}
        self._compiling: dict[Program, list[concurrent.futures.Future[None]]] = {}

    def plan(self, sequences: Sequence[RunningSequence], seconds: float) -> SearchPlan:
        """The search that has waited longest, and as many others as can run in the same pass."""
        waiting = sorted(sequences, key=lambda sequence: self._turns.get(sequence, 0))
        places, asks_host = _kind(waiting[0])
        most = max(min(_BEAMS_PER_SLOT * self._runner.capacity.max_num_seqs, MAX_BEAM_WIDTH) // places, 1)
        chosen = [sequence for sequence in waiting if _kind(sequence) == (places, asks_host)][:most]
        program = Program("search", min(self._runner.levels.bucket(len(chosen)), most), places)
        timed = self._step_seconds.get(program)
        steps = _FIRST_STEPS if timed is None else round(seconds / timed)
        return SearchPlan(chosen, program, min(max(steps, 1), MOST_STEPS))

    def is_compiled(self, program: Program, *, may_wait: bool) -> bool:
        """It compiles on another thread, so that the other requests go on meanwhile, and new ones start."""
        if program not in self._compiling:
            self._compiling[program] = self._runner.compile([program])
        return not concurrent.futures.wait(self._compiling[program], _POLL_SECONDS if may_wait else 0).not_done

    def run(self, plan: SearchPlan, totals: Metrics) -> list[Request]:
        """One burst, to its end. Returns the searches that are over."""
        runner = self._runner
        _, bucket, places = plan.program
        turn = next(self._clock)
        for sequence in plan.sequences:
            self._turns[sequence] = turn
            if not sequence.has_forked:
                runner.begin_search(sequence.slot, sequence.request, [sequence.slot, *sequence.beam_slots])
                sequence.has_forked = True
        slots = [sequence.slot for sequence in plan.sequences]
        answers = [sequence.stopped for sequence in plan.sequences]
        began = time.perf_counter()
        report = jax.device_get(runner.search(slots, bucket, places, plan.steps, answers))
        if steps := int(report.choices.made.any(axis=1).sum()):
            self._step_seconds[plan.program] = (time.perf_counter() - began) / steps
        for index, sequence in enumerate(plan.sequences):
            _take_in(sequence, report, index, totals)
        requests = [sequence.request for sequence in plan.sequences]
        return [request for request in requests if request.error or request.output.finish_reason]


def _kind(sequence: RunningSequence) -> tuple[int, bool]:
    """One that needs the host at every step would hold up the others."""
    search = _search(sequence)
    return beams.places_for(search.width), search.stop_strings is not None


def _search(sequence: RunningSequence) -> BeamSearch:
    assert sequence.request.search is not None
    return sequence.request.search


def _take_in(sequence: RunningSequence, report: SearchReport, index: int, totals: Metrics) -> None:
    request = sequence.request
    search = _search(sequence)
    choices = report.choices
    steps = np.flatnonzero(choices.made[:, index])
    for step in steps:
        search.advance(*jax.tree.map(operator.itemgetter((step, index)), (choices.beams, choices.likeliest)))
    totals.rounds += len(steps)
    totals.generated_tokens += len(steps)

    sequence.stopped = None
    if search.stop_strings and report.is_waiting[index] and search.steps >= search.params.min_tokens:
        sequence.stopped = search.stop_strings.completed_by(np.asarray(report.candidates[index]))

    status = Status(int(report.status[index]))
    is_over = all(search.done)
    if status == Status.NON_FINITE:
        request.error = GenerationError(
            f"After {search.steps} tokens, the logits were NaN or infinite. "
            "Check the weights; if the model runs in float16, try bfloat16 or float32."
        )
    elif status != Status.RUNNING:
        raise GenerationError(f"A search ended in the unexpected state {status.name}.")
    elif is_over and not any(search.ended):
        tokens = search.furthest.token_ids
        request.error = request.dead_end(tokens) or GenerationError(
            f"After {len(tokens)} tokens, a logits processor ruled out every token of every beam."
        )
    elif is_over:
        request.output.end("length")
    elif request.streaming and len(steps):
        request.notify(request)
