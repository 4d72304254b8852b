"""Which speculation level each burst runs, and which further ones are compiled. It feeds the adaptive controllers."""

import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from specjax.decode.token_log import WAS_DRAFTED
from specjax.engine.executor.compiler import Program
from specjax.engine.executor.runner import Runner
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.adaptive_controller import Account, AdaptiveController, Choice, Row
from specjax.engine.scheduler.fairness import FairQueue
from specjax.engine.scheduler.forecast import LATEST_TOKENS, Forecast, ShadowLookup, hits_of_rounds
from specjax.engine.scheduler.round_costs import Timing
from specjax.kernels.device import device_profile

# The chance of a hit, before there is any evidence.
_OF_A_LOOKUP, _OF_A_NETWORK, _OF_A_PREDICTION = 0.0, 0.6, 0.9
_LEAST_COMPILE_SECONDS = 4.0  # a program that came from a cache says nothing of one that is not there
_SAMPLE_OF_THE_QUEUE = 32
_FELT_BESIDE_AN_ACCELERATOR = 0.05  # of a compile's time, since it runs on cores that decoding does not need


@dataclasses.dataclass
class _Followed:
    row: Row
    shadow: ShadowLookup | None = None


class Speculation:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._levels = runner.levels
        self._controllers: dict[int, AdaptiveController] = {}
        self._forecast = Forecast(_OF_A_LOOKUP if runner.levels.lookup else _OF_A_NETWORK)
        self._followed = weakref.WeakKeyDictionary[Request, _Followed]()
        self.prepared: set[Program] = set()  # the bursts that have run once
        self._compile_seconds = _LEAST_COMPILE_SECONDS
        self._requests = 0
        self._tokens = 0

    def note_prepared(self, program: Program, seconds: float) -> None:
        self.prepared.add(program)
        self._compile_seconds = max(self._compile_seconds, seconds)

    def startable(self, bucket: int, levels: Iterable[int]) -> list[int]:
        """Those that are not waiting for their turn to compile."""
        return [level for level in levels if not self._runner.compiler.is_deferred(Program("burst", bucket, level))]

    def choose(
        self, requests: Sequence[Request], waiting: FairQueue[Request], seconds: float, in_flight: Choice | None
    ) -> Choice:
        bucket = self._levels.bucket(len(requests))
        controller = self._controller(bucket)
        rows = [self._follow(request).row for request in requests]
        choices = self._levels.choices(bucket)
        wanted = choices if any(request.params.speculate for request in requests) else (self._levels.plain,)
        startable = self.startable(bucket, wanted) or self.startable(bucket, choices) or list(wanted)
        ready = [level for level in startable if self._is_ready(Program("burst", bucket, level))]
        if not ready:
            first = self._levels.first(bucket)
            if first not in startable or any(request.prediction for request in requests):
                first = controller.promising(rows, startable)
            ready = [first]
        elif len(ready) < len(startable) == len(wanted):  # one compiles at a time
            missing = [level for level in startable if level not in ready]
            felt = self._compile_seconds * (1 if self._compiling_stalls else _FELT_BESIDE_AN_ACCELERATOR)
            tokens = self._tokens_to_come(requests, waiting)
            level = controller.worth_compiling(
                rows, ready, missing, tokens=tokens, seconds=self._compile_seconds, felt=felt
            )
            if level is not None and not self._compile(Program("burst", bucket, level)):
                ready = [level]  # several hosts compile a program at its first call
        return controller.choose(rows, ready, seconds, in_flight)

    def observe(self, request: Request, bucket: int, level: int, entries: Int[np.ndarray, "n 4"]) -> None:
        """The entries of a `Report` for the request's newest tokens, before it has taken them in."""
        self._tokens += len(entries)
        followed = self._follow(request)
        forecast = followed.row.forecast
        if not (self._levels.adaptive and forecast and len(entries)):
            return
        levels = self._controller(bucket).levels
        drafting = [each for each in levels.values() if each.depth]
        count = min(len(entries), LATEST_TOKENS)
        if level != self._levels.plain:
            hits = hits_of_rounds(entries[:, 1 + WAS_DRAFTED].tolist(), levels[level].depth)
            forecast.learn(drafting, hits[-count:], levels[level])
        elif drafting and (lookup := self._levels.lookup):
            if followed.shadow is None:
                followed.shadow = ShadowLookup([*request.recalled.tolist(), *request.prediction], lookup.min_match)
            hits = followed.shadow.hits(request.tokens + entries[:, 0].tolist(), count)
            forecast.learn(drafting, hits, levels[level])
        else:
            forecast.age(count)

    def record(self, requests: Sequence[Request], choice: Choice, timing: Timing) -> None:
        rows = [self._follow(request).row for request in requests]
        self._controller(self._levels.bucket(len(requests))).record(choice, rows, timing)

    def _compile(self, burst: Program) -> bool:
        """In the background, if the engine can. The drafter's catching up must not compile while it is timed."""
        lags = self._runner.drafter_remembers and not self._runner.speculator.drafter.taps
        return bool(self._runner.compile([Program("catch_up"), burst] if lags else [burst], deferred=True))

    @property
    def _compiling_stalls(self) -> bool:
        return device_profile().is_cpu or self._runner.broadcaster is not None

    def _tokens_to_come(self, running: Sequence[Request], waiting: FairQueue[Request]) -> float:
        """A request that may stop at any token is taken to run as long again as it has, or as others have."""
        usual = self._tokens / self._requests

        def to_come(request: Request) -> float:
            most = request.limit - request.length
            return most if request.params.ignore_eos else min(most, max(usual, len(request.output.tokens)))

        sample = list(itertools.islice(waiting, _SAMPLE_OF_THE_QUEUE))
        return sum(map(to_come, running)) + sum(map(to_come, sample)) * len(waiting) / max(len(sample), 1)

    def _is_ready(self, program: Program) -> bool:
        return program in self.prepared or self._runner.compiler.is_compiled(program)

    def _follow(self, request: Request) -> _Followed:
        if request not in self._followed:
            forecast = self._forecast.for_request(_OF_A_PREDICTION if request.prediction else None)
            speculates = request.params.speculate and request.params.num_speculative_tokens != 0
            row = Row(forecast if speculates else None, Account(request.limit - request.length))
            self._followed[request] = _Followed(row)
            self._requests += 1
        return self._followed[request]

    def _controller(self, bucket: int) -> AdaptiveController:
        if bucket not in self._controllers:
            levels = self._levels
            described = {level: levels.describe(bucket, level) for level in (*levels.choices(bucket), levels.plain)}
            is_informed = levels.lookup is not None
            self._controllers[bucket] = AdaptiveController(described, levels.plain, is_informed=is_informed)
        return self._controllers[bucket]
