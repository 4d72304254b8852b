"""How much to speculate. Costs come from the clock, and so take in batch, context and device; gains from forecasts."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specjax.engine.executor.speculation_levels import NO_STOP_LOSS, Level
from specjax.engine.scheduler.forecast import Forecast
from specjax.engine.scheduler.round_costs import RoundCosts, Timing

_MARGIN = 0.01  # of plain decoding's time, which speculation may lose
_ADVANCE_TOKENS = 128  # a request has the margin on this many of its tokens from the start
_MOST_CREDIT = 8  # steps, so that old gains cannot pay for a long run of losses
_MOST_DEBT = 64  # steps, so that one stall cannot turn speculation off for good
_OVERDRAFT = 1.5  # steps, where drafts promise to pay well: an unlucky round should not cost a request its drafter
_PAYS_WELL, _OWN_TOKENS = 1.3, 16

_TRIAL_ROUNDS = 4
_TRIAL_SAMPLES, _TRIAL_SECONDS = 16, 0.04  # a large batch needs fewer rounds, but they must be long enough to time
_TRIAL_BUDGET = 8  # in rounds of the best level: a trial of a far dearer one is cut short
_LEAST_PATIENCE, _MOST_PATIENCE = 4, 128  # the wait after a trial, as a multiple of its cost
_OPENING_TOKENS = 48
_WATCHED_ROUNDS = 16  # in a plain burst, while a lookup may become worth running at any token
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
        self.credit = min(max(self.credit + gain + earned, -_MOST_DEBT), _MOST_CREDIT + reserve)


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
        self._costs = RoundCosts(levels, plain)
        self._account = Account()
        self._waking = 0.0  # the steps that the drafter last took to catch up
        self._best = plain
        self._patience = _LEAST_PATIENCE
        self._tried_at = 0.0
        self._wait = 0.0
        self._tried_an_opening = False
        self._compile_seconds = 0.0

    def choose(self, rows: Sequence[Row], ready: Sequence[int], seconds: float, in_flight: Choice | None) -> Choice:
        """The next burst, which is to last about this long."""
        plain = self._plain
        if len(ready) == 1:
            return self._burst(ready[0], seconds)
        if plain in ready and not self._costs.knows_plain:
            return self._burst(plain, _TRIAL_SECONDS)  # the accounts are kept in its steps
        best = self.promising(rows, ready)
        if best != self._best:
            self._best = best
            self._patience = _LEAST_PATIENCE

        is_paused = (in_flight.level if in_flight else self._costs.last) == plain
        credit = self._credit(best, rows, is_paused=is_paused) if plain in ready else math.inf
        spare = credit - (in_flight.exposure if in_flight else 0)
        if best == plain and self._is_informed:
            seconds = min(seconds, max(_WATCHED_ROUNDS * self._costs.seconds(plain), _TRIAL_SECONDS))
        if in_flight and in_flight.is_trial:
            choice = self._burst(best, _TRIAL_SECONDS)  # its result may change the choice
        else:
            choice = self._trial(best, rows, ready, spare) or self._burst(best, seconds)
        if choice.level == plain or plain not in ready:
            return choice
        if spare <= 0:
            until_repaid = -credit / _MARGIN * self._costs.seconds(plain)
            return self._burst(plain, min(max(until_repaid, _TRIAL_SECONDS), seconds))
        # Half is kept for the next burst, which is queued before this one's result is known.
        return dataclasses.replace(choice, stop_loss=(self._costs.highest_price(choice.level), spare / 2))

    def record(self, choice: Choice, rows: Sequence[Row], timing: Timing) -> None:
        level = choice.level
        costs = self._costs
        tokens = timing.tokens
        has_woken = costs.last == self._plain != level and costs.bursts > 0
        seconds = costs.add(level, timing)
        step = costs.seconds(self._plain)
        # By the price and not by the clock, since a longer context would have slowed plain decoding too.
        gain = 0 if level == self._plain else tokens - timing.rounds * costs.price(level) - costs.overhead / step
        # Before a request's first burst, a plain engine would have waited as long.
        delay = timing.setup / step if any(row.account.tokens for row in rows) else 0
        if has_woken and delay:
            self._waking = min(delay, _MOST_DEBT)
        self._account.add(gain - delay, tokens, self._waking)
        gain -= 0 if has_woken else delay
        if choice.is_trial:
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
            self._wait = self._patience * (timing.setup + seconds)
            self._tried_at = costs.clock
            self._tried_an_opening = _is_opening(rows)
        for row in rows:
            row.account.add(gain, tokens)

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
        if not (missing and self._costs.bursts > 1):
            return None
        now = max(self._rate(level, rows) for level in ready)
        level = self.promising(rows, missing)
        to_come = tokens / len(rows) / now * self._costs.seconds(self._plain)
        if to_come * (1 - now / self._rate(level, rows)) >= _COMPILE_RETURN * seconds:
            return level
        affordable = _COMPILE_MARGIN * (self._costs.clock + to_come) - self._compile_seconds
        if felt <= affordable and self._could_beat(level, now, rows):
            self._compile_seconds += felt
            return level
        return None

    def _credit(self, level: int, rows: Sequence[Row], *, is_paused: bool) -> float:
        waking = self._waking if is_paused and any(row.account.tokens for row in rows) else 0
        engine = self._account.credit - waking
        own = statistics.fmean(row.account.credit for row in rows)
        if self._rate(level, rows) < _PAYS_WELL:
            return min(engine, own)
        if not self._is_informed:
            return min(engine, own + _OVERDRAFT)
        # A lookup's is kept until the request's own text speaks for it, since it may begin to copy only later.
        is_shown = statistics.fmean(row.account.tokens for row in rows) >= _OWN_TOKENS
        return min(engine, own) + (_OVERDRAFT if is_shown else 0)

    def _burst(self, level: int, seconds: float) -> Choice:
        """A cost may be far off at first, so bursts grow with the evidence."""
        seconds = seconds if self._costs.is_timed(level) else min(seconds, _TRIAL_SECONDS)
        most = 2 * self._costs.recent_rounds
        return Choice(level, max(1, math.ceil(min(seconds / self._costs.seconds(level), most))))

    def _trial(self, best: int, rows: Sequence[Row], ready: Sequence[int], credit: float) -> Choice | None:
        if not self._is_time_to_try(best, rows):
            return None
        rate = self._rate(best, rows)
        others = [level for level in reversed(ready) if level != best and self._could_beat(level, rate, rows)]
        affordable = [level for level in others if self._costs.price(level) - 1 <= credit or level == self._plain]
        if not affordable:
            return None
        level = min(affordable, key=self._costs.timed_at)
        seconds = self._costs.seconds(level)
        sampled = min(_TRIAL_SAMPLES / len(rows), _TRIAL_ROUNDS, _TRIAL_BUDGET * self._costs.seconds(best) / seconds)
        return Choice(level, math.ceil(max(sampled, _TRIAL_SECONDS / seconds)), is_trial=True)

    def _is_time_to_try(self, best: int, rows: Sequence[Row]) -> bool:
        """A new request may suit a paused network. But it can afford few trials, so not all are spent on openings."""
        waited = self._costs.clock - self._tried_at
        if best == self._plain and not self._is_informed and _is_opening(rows):
            return not self._tried_an_opening or waited > 2 * self._wait
        return waited > self._wait

    def _could_beat(self, level: int, rate: float, rows: Sequence[Row]) -> bool:
        if level == self._plain or not self._is_informed:
            return True
        return _DOUBT * self._rate(level, rows) * self._costs.price(level) / self._costs.lowest_price(level) > rate

    def _rate(self, level: int, rows: Sequence[Row]) -> float:
        """The speed to expect, where that of plain decoding is 1."""
        described = self.levels[level]
        gain = statistics.fmean(row.forecast.tokens_per_round(described) if row.forecast else 1 for row in rows)
        return min(gain, described.nodes) / self._costs.price(level)


def _is_opening(rows: Sequence[Row]) -> bool:
    return all(row.account.tokens < _OPENING_TOKENS for row in rows)
