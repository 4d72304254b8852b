"""The engine's choice of speculation levels, over a made-up device whose costs are stated. No clock is read."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np

from specjax import SamplingParams
from specjax.decode.drafting.drafter import Plain
from specjax.engine.executor.compiler import Program
from specjax.engine.executor.programs import most_rounds
from specjax.engine.executor.speculation_levels import SpeculationLevels
from specjax.engine.requests.output import Output
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.fairness import FairQueue
from specjax.engine.scheduler.round_costs import Timing
from specjax.engine.scheduler.speculation import Speculation


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    step: float  # seconds
    per_node: float  # in steps, for each draft in the batch
    drafting: float  # in steps
    per_burst: float = 0.0005  # seconds
    compile: float = 15.0
    catch_up: float = 0.0


def answer(seed, length, chance=0.0, copied=()):
    """A request, its answer, and 1 for each token that no drafter gets. `copied` spans are the prompt's."""
    draw = random.Random(seed)
    prompt = draw.sample(range(50_000), k=max([1, *(stop for _, stop in copied)]))
    tokens = draw.sample(range(50_000, 100_000), k=length)
    misses = [0 if draw.random() < chance else 1 for _ in tokens]
    for start, stop in copied:
        tokens[start:stop] = prompt[start:stop]
        misses[start + 1 : stop] = [0] * (stop - start - 1)
    misses[-1] = 1
    params = SamplingParams()
    limit = len(prompt) + max(length, 256) if length > 16 else len(prompt) + length  # it ends without warning
    request = Request(prompt=prompt, params=params, seed=0, limit=limit, output=Output(params, (), None))
    return SimpleNamespace(request=request, tokens=tokens, misses=misses, done=0)


class Engine:
    """As the scheduler does, it chooses each burst before it has read the report of the one before."""

    def __init__(self, machine, drafter, rows=1, *, warm=True):
        self.machine = machine
        self.levels = SpeculationLevels(drafter, rows, adaptive=True, may_pack=True)
        self.compiler = self
        self.broadcaster = None
        self.drafter_remembers = False
        self.stall = 0  # seconds by which the host will be late for the next report
        self.clock = 0.0
        self.compiled = {}  # when each program is ready
        self.history = []
        self._noise = random.Random(0)
        self._speculation = Speculation(self)
        self._rows = rows
        self._plain = Engine(machine, Plain(), rows) if drafter.size > 1 else None
        for level in self.levels.choices(rows) if warm else ():
            self._speculation.note_prepared(Program("burst", rows, level), machine.compile)

    def is_deferred(self, program):
        return self.compiled.get(program, 0) > self.clock

    def is_compiled(self, program):
        return program in self.compiled and not self.is_deferred(program)

    def compile(self, programs, deferred):
        self.clock += self.machine.compile * (self.machine.platform == "cpu")
        self.compiled |= dict.fromkeys(programs, self.clock + self.machine.compile * (self.machine.platform != "cpu"))
        return programs

    def speed(self, *batch, **options):
        """Of a batch to the end of its first answer, where that of an engine with no drafter is 1."""
        twins = [answer(0, min(len(each.tokens), 2000)) for each in batch]
        return self._tokens_a_second(batch, **options) / self._plain._tokens_a_second(twins, **options)

    def _tokens_a_second(self, batch, waiting=(), burst=0.2):
        queue = FairQueue()
        for each in waiting:
            queue.add(each.request)
        requests = [each.request for each in batch]
        began = self.clock
        in_flight = None
        while all(each.done < len(each.tokens) for each in batch):
            choice = self._speculation.choose(requests, queue, burst, in_flight and in_flight[0])
            program = Program("burst", self._rows, choice.level)
            if not self._speculation.prepared:
                self._speculation.note_prepared(program, self.machine.compile)
            assert program in self._speculation.prepared or self.is_compiled(program)
            queued = self._run(batch, choice)
            self._report(requests, in_flight)
            in_flight = queued
        self._report(requests, in_flight)
        return sum(each.done for each in batch) / (self.clock - began)

    def _run(self, batch, choice):
        machine = self.machine
        level = self.levels.describe(self._rows, choice.level)
        choice.rounds = min(choice.rounds, most_rounds(level.depth))
        price, allowance = choice.stop_loss
        entries = [[] for _ in batch]
        rounds = 0
        while rounds < choice.rounds:
            behind = rounds * price - np.mean([len(own) for own in entries])
            if behind >= allowance or any(each.done == len(each.tokens) for each in batch):
                break
            rounds += 1
            room = (level.nodes - 1) * len(batch)
            for each, own in zip(batch, entries, strict=True):
                drafts = [*each.misses[each.done : each.done + min(level.depth, room)], 1].index(1)
                room -= drafts
                own += [[each.tokens[each.done + step], step < drafts, 0, 0] for step in range(drafts + 1)]
                each.done += drafts + 1
        steps = 1 + (level.depth > 0) * machine.drafting + machine.per_node * (level.nodes - 1) * len(batch)
        seconds = (rounds * steps * machine.step + machine.per_burst) * self._noise.uniform(0.99, 1.01)
        setup = machine.catch_up if level.depth and self.history[-1:] == [self.levels.plain] else 0
        self.clock += seconds + setup
        self.history.append(choice.level)
        stall, self.stall = self.stall, 0
        tokens = float(np.mean([len(own) for own in entries]))
        return choice, entries, Timing(rounds, tokens, seconds + stall, setup, is_late=stall > 0)

    def _report(self, requests, burst):
        if burst is None:
            return
        choice, entries, timing = burst
        self._speculation.record(requests, choice, timing)
        for request, own in zip(requests, entries, strict=True):
            self._speculation.observe(request, self._rows, choice.level, np.array(own))
            request.output.tokens += [token for token, *_ in own]
