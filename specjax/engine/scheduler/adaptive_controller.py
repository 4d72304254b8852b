"""How much to speculate. Costs come from the clock, and so take in batch, context and device; gains from forecasts."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specjax.engine.executor.speculation_levels import NO_STOP_LOSS, Level
from specjax.engine.scheduler.forecast import Forecast

_MARGIN = 0.0125  # of plain decoding's time, which speculation may lose
_ADVANCE_TOKENS = 128  # a request has the margin on this many of its tokens from the start
_MOST_CREDIT = 8  # steps, so that old gains cannot pay for a long run of losses
_OVERDRAFT = 1.5  # steps, for requests whose own text shows that drafts would have paid well
_PAYS_WELL, _OWN_TOKENS = 1.3, 16

_TRIAL_ROUNDS = 4
_TRIAL_SAMPLES, _TRIAL_SECONDS = 16, 0.04  # a large batch needs fewer rounds, but they must be long enough to time
_TRIAL_BUDGET = 8  # in rounds of the best level: a trial of a far dearer one is cut short
_LEAST_PATIENCE, _MOST_PATIENCE = 4, 128  # the wait after a trial, as a multiple of its cost
_MEMORY_ROUNDS = 32  # a cost is a running mean over about this many rounds
_DOUBT_OF_A_GUESS = 1.4
_DOUBT = 1.15  # how far short of the truth a lookup's forecast may be

_COMPILE_MARGIN = 0.01  # of the time spent decoding, which may go into programs that only might pay
_COMPILE_RETURN = 2  # what a program must be expected to save on the work in hand, as a multiple of its compile


class Account:
    """The plain steps that speculation may still lose: what it has gained, and a margin on each token."""

    def __init__(self, most_tokens: float = math.inf) -> None:
        self.tokens = 0.0
        self._advanced = min(most_tokens, _ADVANCE_TOKENS)
        self.credit = _MARGIN * self._advanced

    def add(self, gain: float, tokens: float, reserve: float = 0) -> None:
        """It may save up a `reserve` beside the most credit."""
        self.tokens += tokens
        earned = _MARGIN * min(max(self.tokens - self._advanced, 0), tokens)
        self.credit = min(self.credit + gain + earned, _MOST_CREDIT + reserve)


class Row(NamedTuple):
    """A request, as the controller sees it."""

    forecast: Forecast | None  # None if it does not speculate
    account: Account


@dataclasses.dataclass
class Choice:
    level: int
    rounds: int  # at most
    stop_loss: tuple[float, float] = NO_STOP_LOSS
    is_trial: bool = False

    @property
    def exposure(self) -> float:
        """The most steps that it can lose. The round that passes the allowance is the last."""
        price, allowance = self.stop_loss
        risk = max(price - 1, 0)
        return min(self.rounds * risk, allowance + risk)


@dataclasses.dataclass
class _Cost:
    seconds: float = 0
    rounds: float = 0
    measured_at: float = -math.inf


class AdaptiveController:
    """Chooses among the levels of one batch size.

    It takes the level that promises the most tokens a second, and now and then tries another for a few rounds. After
    each trial that changes nothing it waits four times as long. Forecasts can be wrong, so it also keeps accounts, for
    the engine and for each request, and drafts only as far as they could bear to lose.
    """

    def __init__(self, levels: Mapping[int, Level], plain: int, *, is_informed: bool = False) -> None:
        """`is_informed` says that forecasts hold for levels that are not running."""
        self.levels = levels
        self._plain = plain
        self._is_informed = is_informed
        self._costs = {level: _Cost() for level in levels}
        self._account = Account()
        self._waking = 0.0  # the steps that the drafter last took to catch up
        self._clock = 0.0  # seconds spent decoding
        self._bursts = 0
        self._last = plain
        self._stint = 0  # rounds in a row at that level
        self._best = plain
        self._patience = _LEAST_PATIENCE
        self._next_trial = 0.0
        self._compile_seconds = 0.0

    def choose(self, rows: Sequence[Row], ready: Sequence[int], seconds: float, in_flight: Choice | None) -> Choice:
        """The next burst, which is to last about this long."""
        plain = self._plain
        if len(ready) == 1:
            return self._burst(ready[0], seconds)
        step = self._costs[plain]
        if plain in ready and (self._bursts < 2 or (step.seconds < _TRIAL_SECONDS and step.rounds < _MEMORY_ROUNDS)):
            return self._burst(plain, _TRIAL_SECONDS)  # the accounts are kept in its steps
        best = self.promising(rows, ready)
        if best != self._best:
            self._best = best
            self._patience = _LEAST_PATIENCE

        is_paused = (in_flight.level if in_flight else self._last) == plain
        credit = self._credit(best, rows, is_paused=is_paused) if plain in ready else math.inf
        spare = credit - (in_flight.exposure if in_flight else 0)
        if in_flight and in_flight.is_trial:
            choice = self._burst(best, _TRIAL_SECONDS)  # its result may change the choice
        else:
            choice = self._trial(best, rows, ready, spare) or self._burst(best, seconds)
        if choice.level == plain or plain not in ready:
            return choice
        if spare <= 0:
            until_repaid = -credit / _MARGIN * self._round_seconds(plain)
            return self._burst(plain, min(max(until_repaid, _TRIAL_SECONDS), seconds))
        # Half is kept for the next burst, which is queued before this one's result is known.
        return dataclasses.replace(choice, stop_loss=(self._highest_price(choice.level), spare / 2))

    def record(
        self, choice: Choice, rows: Sequence[Row], *, rounds: int, tokens: float, seconds: float, setup: float = 0
    ) -> None:
        """`tokens` are for a row. Setting up is the host's call and the drafter's catching up: no part of a round."""
        level = choice.level
        self._clock += seconds + setup
        has_woken = self._last == self._plain != level and self._bursts > 0
        self._measure(level, rounds, seconds)
        step = self._round_seconds(self._plain)
        gain = 0 if level == self._plain or self._bursts == 1 else tokens - seconds / step
        delay = setup / step if any(row.account.tokens for row in rows) else 0  # plain decoding has only the first
        if has_woken and delay:
            self._waking = delay
        self._account.add(gain - delay, tokens, self._waking)
        gain -= 0 if has_woken else delay
        for row in rows:
            row.account.add(gain, tokens)
        if choice.is_trial:
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
            self._next_trial = self._clock + self._patience * (setup + seconds)

    def promising(self, rows: Sequence[Row], levels: Sequence[int]) -> int:
        return max(reversed(levels), key=lambda level: self._rate(level, rows))

    def worth_compiling(
        self,
        rows: Sequence[Row],
        ready: Sequence[int],
        missing: Sequence[int],
        *,
        tokens: float,
        seconds: float,
        felt: float,
    ) -> int | None:
        """One of the `missing`, if the `tokens` to come would pay for its compile, or if that would not be noticed.

        A compile takes `seconds`, and holds up decoding for the `felt` ones.
        """
        if not (missing and self._bursts > 1):
            return None
        now = max(self._rate(level, rows) for level in ready)
        level = self.promising(rows, missing)
        to_come = tokens / len(rows) / now * self._round_seconds(self._plain)
        if to_come * (1 - now / self._rate(level, rows)) >= _COMPILE_RETURN * seconds:
            return level
        affordable = _COMPILE_MARGIN * (self._clock + to_come) - self._compile_seconds
        if felt <= affordable and self._could_beat(level, now, rows):
            self._compile_seconds += felt
            return level
        return None

    def _credit(self, level: int, rows: Sequence[Row], *, is_paused: bool) -> float:
        waking = self._waking if is_paused and any(row.account.tokens for row in rows) else 0
        credit = min(self._account.credit - waking, statistics.fmean(row.account.credit for row in rows))
        is_shown = self._is_informed and statistics.fmean(row.account.tokens for row in rows) >= _OWN_TOKENS
        return credit + (_OVERDRAFT if is_shown and self._rate(level, rows) >= _PAYS_WELL else 0)

    def _burst(self, level: int, seconds: float) -> Choice:
        """A cost may be far off at first, so bursts grow with the evidence."""
        seconds = seconds if self._costs[level].rounds else min(seconds, _TRIAL_SECONDS)
        most = 2 * sum(cost.rounds for cost in self._costs.values())
        return Choice(level, max(1, math.ceil(min(seconds / self._round_seconds(level), most))))

    def _trial(self, best: int, rows: Sequence[Row], ready: Sequence[int], credit: float) -> Choice | None:
        if self._clock <= self._next_trial:
            return None
        rate = self._rate(best, rows)
        others = [level for level in reversed(ready) if level != best and self._could_beat(level, rate, rows)]
        affordable = [level for level in others if self._price(level) - 1 <= credit or level == self._plain]
        if not affordable:
            return None
        level = min(affordable, key=lambda level: self._costs[level].measured_at)
        seconds = self._round_seconds(level)
        sampled = min(_TRIAL_SAMPLES / len(rows), _TRIAL_ROUNDS, _TRIAL_BUDGET * self._round_seconds(best) / seconds)
        return Choice(level, math.ceil(max(sampled, _TRIAL_SECONDS / seconds)), is_trial=True)

    def _could_beat(self, level: int, rate: float, rows: Sequence[Row]) -> bool:
        if level == self._plain or not self._is_informed:
            return True
        price = self._price(level)
        least_price = price if self._costs[level].rounds else math.sqrt(price)
        return _DOUBT * self._rate(level, rows) * price / least_price > rate

    def _rate(self, level: int, rows: Sequence[Row]) -> float:
        """The speed to expect, where that of plain decoding is 1."""
        described = self.levels[level]
        gain = statistics.fmean(row.forecast.tokens_per_round(described) if row.forecast else 1 for row in rows)
        return min(gain, described.nodes) / self._price(level)

    def _price(self, level: int) -> float:
        """The time of a round, in plain steps."""
        if not any(cost.rounds for cost in self._costs.values()):
            return self.levels[level].guess
        return self._round_seconds(level) / self._round_seconds(self._plain)

    def _highest_price(self, level: int) -> float:
        return self._price(level) * (1 if self._costs[level].rounds else _DOUBT_OF_A_GUESS)

    def _round_seconds(self, level: int) -> float:
        for known in (level, self._plain, *self._costs):
            if (cost := self._costs[known]).rounds:
                return cost.seconds / cost.rounds * self.levels[level].guess / self.levels[known].guess
        return math.inf

    def _measure(self, level: int, rounds: int, seconds: float) -> None:
        """The very first burst, which often waits for memory, is forgotten after the next."""
        before = self._round_seconds(level)
        if self._bursts == 1:
            self._costs = {each: _Cost() for each in self._costs}
        self._bursts += 1
        self._stint = self._stint if level == self._last else 0
        self._last = level

        cost = self._costs[level]
        is_stale = self._clock - cost.measured_at > _MEMORY_ROUNDS * before + seconds
        kept = min(1, rounds / cost.rounds) if is_stale and cost.rounds else math.exp(-rounds / _MEMORY_ROUNDS)
        self._costs[level] = _Cost(kept * cost.seconds + seconds, kept * cost.rounds + rounds, self._clock)
        # Once a level's own cost has settled, a change in it is the context's or the machine's, and holds for all.
        if self._stint >= _MEMORY_ROUNDS:
            drift = self._round_seconds(level) / before
            for other in self._costs.keys() - {level}:
                self._costs[other].seconds *= drift
        self._stint += rounds
