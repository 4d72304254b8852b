"""What a round takes at each speculation level of one batch size: as timed, or else as guessed from the others."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from specjax.engine.executor.speculation_levels import Level

_MEMORY_ROUNDS = 32  # a cost is a running mean over about this many rounds
_LONG_ENOUGH = 0.04  # seconds, to time fewer rounds than that
_TRUSTED_ROUNDS = 2048  # after the time of this many, a cost is in doubt again
_DOUBT_OF_A_GUESS = 1.4  # how many times its guessed price a level may turn out to cost
_LATE_SLACK = 1.5  # a burst that the host read late is taken to have lasted at most this many times its estimate
_LEVERAGE = 8  # a burst's overhead is told from two lengths that are this far apart


class Timing(NamedTuple):
    """What a burst did."""

    rounds: int
    tokens: float  # for a row
    seconds: float
    setup: float = 0  # the host's call and the drafter's catching up, which are no part of a round
    is_late: bool = False  # it had ended before the host looked, so `seconds` is only a bound


@dataclasses.dataclass
class _Cost:
    seconds: float = 0
    rounds: float = 0
    bursts: float = 0
    measured_at: float = -math.inf
    shortest: tuple[float, int] = (math.inf, 1)  # the seconds and the rounds of a burst

    def per_round(self, overhead: float) -> float:
        return max(self.seconds - self.bursts * overhead, self.seconds / 4) / self.rounds

    def overhead(self) -> float | None:
        """What a burst takes beside its rounds, if the shortest is far enough from the mean to tell."""
        seconds, rounds = self.shortest
        if self.rounds < _LEVERAGE * rounds * self.bursts:
            return None
        return max(seconds * self.rounds - rounds * self.seconds, 0) / (self.rounds - rounds * self.bursts)


class RoundCosts:
    """A price is the time of a round, in plain steps."""

    def __init__(self, levels: Mapping[int, Level], plain: int) -> None:
        self._levels = levels
        self._plain = plain
        self._costs = {level: _Cost() for level in levels}
        self._overhead: float | None = None  # without it, a level that has had only short trials looks dear
        self._stint = 0  # rounds in a row at the last level
        self.last = plain
        self.bursts = 0
        self.clock = 0.0  # seconds spent decoding

    @property
    def overhead(self) -> float:
        return self._overhead or 0

    @property
    def recent_rounds(self) -> float:
        return sum(cost.rounds for cost in self._costs.values())

    @property
    def knows_plain(self) -> bool:
        cost = self._costs[self._plain]
        return self.bursts > 1 and (cost.seconds >= _LONG_ENOUGH or cost.rounds >= _MEMORY_ROUNDS)

    def is_timed(self, level: int) -> bool:
        return self._costs[level].rounds > 0

    def timed_at(self, level: int) -> float:
        return self._costs[level].measured_at

    def seconds(self, level: int) -> float:
        for known in (level, self._plain, *self._costs):
            if self.is_timed(known):
                scale = self._levels[level].guess / self._levels[known].guess
                return scale * self._costs[known].per_round(self.overhead)
        return math.inf

    def price(self, level: int) -> float:
        return self.seconds(level) / self.seconds(self._plain) if self.bursts else self._levels[level].guess

    def highest_price(self, level: int) -> float:
        return self.price(level) * (1 if self.is_timed(level) else _DOUBT_OF_A_GUESS)

    def lowest_price(self, level: int) -> float:
        cost = self._costs[level]
        is_trusted = cost.bursts > 1 and self.clock - cost.measured_at < _TRUSTED_ROUNDS * self.seconds(level)
        return self.price(level) if is_trusted else math.sqrt(self.price(level))

    def add(self, level: int, timing: Timing) -> float:
        """Returns the seconds that the burst is taken to have lasted."""
        rounds = timing.rounds
        before = self.seconds(level)
        seconds = min(timing.seconds, _LATE_SLACK * (rounds * before + self.overhead) if timing.is_late else math.inf)
        if self.bursts == 1:  # the very first often waits for memory
            self._costs = {each: _Cost() for each in self._costs}
        self.bursts += 1
        self._stint = self._stint if level == self.last else 0
        self.last = level

        cost = self._costs[level]
        kept = math.exp(-rounds / _MEMORY_ROUNDS)
        if cost.rounds and self.clock - cost.measured_at > _MEMORY_ROUNDS * before:
            kept = min(kept, rounds / cost.rounds, seconds / cost.seconds)  # what is stale counts no more than this
        self.clock += seconds + timing.setup
        cost.seconds = kept * cost.seconds + seconds
        cost.rounds = kept * cost.rounds + rounds
        cost.bursts = kept * cost.bursts + 1
        cost.measured_at = self.clock
        cost.shortest = min(cost.shortest, (seconds, rounds))

        # Once a level's own cost has settled, a change in it is the context's or the machine's, and holds for all.
        if self._stint >= _MEMORY_ROUNDS:
            drift = self.seconds(level) / before
            for other in self._costs.keys() - {level}:
                self._costs[other].seconds *= drift
        self._stint += rounds
        if self._overhead is None:
            self._overhead = cost.overhead()
        return seconds
