"""How much to speculate. The choice is made by the clock, so it takes in acceptance, batch, context and device."""

import dataclasses
import math
from collections.abc import Sequence

_TRIAL_ROUNDS = 4
_TRIAL_SAMPLES, _TRIAL_SECONDS = 16, 0.04  # a large batch needs fewer rounds, if they are long enough to time
_TRIAL_BUDGET = 8  # in rounds of the best level: a trial of a far dearer one is cut short
_LEAST_PATIENCE, _MOST_PATIENCE = 4, 128  # the wait after a trial, as a multiple of its cost
_MEMORY_ROUNDS = 32  # a speed is a running mean over about this many rounds


@dataclasses.dataclass
class _Speed:
    tokens: float = 0
    seconds: float = 0
    rounds: float = 0
    measured_at: float = -math.inf

    @property
    def round_seconds(self) -> float:
        return self.seconds / self.rounds if self.rounds else math.inf

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0


class AdaptiveController:
    """Chooses among levels for one batch size. It starts in the first, and the last one drafts least.

    It stays in the fastest level that it knows, and now and then tries another for a few rounds. After each trial that
    changes nothing it waits four times as long, so that trials soon take a small and bounded share of the time.
    """

    def __init__(self, levels: Sequence[int], rows: int = 1) -> None:
        self._rows = rows
        self._speeds = {level: _Speed() for level in levels}
        self._compiled: set[int] = set()
        self._compile_seconds = 0.0
        self._clock = 0.0  # seconds spent decoding
        self._bursts = 0
        self._patience = _LEAST_PATIENCE
        self._next_trial = 0.0

    def note_compiled(self, level: int, *, seconds: float) -> None:
        self._compiled.add(level)
        self._compile_seconds += seconds

    def is_compiled(self, level: int) -> bool:
        return level in self._compiled

    def is_trial(self, level: int) -> bool:
        return level != self._best()

    def choose(self, burst_seconds: float, *, may_try: bool = True) -> tuple[int, int]:
        """The level for the next burst, and its most rounds."""
        best = self._best()
        others = [level for level in reversed(self._speeds) if level != best and self._affordable(level)]
        speed = self._speeds[best]
        if may_try and others and self._clock > self._next_trial:
            level = min(others, key=lambda level: self._speeds[level].measured_at)
            seconds = self._speeds[level if self._speeds[level].rounds else best].round_seconds
            enough = max(_TRIAL_SAMPLES / self._rows, _TRIAL_SECONDS / seconds)
            return level, math.ceil(min(enough, _TRIAL_ROUNDS, _TRIAL_BUDGET * speed.round_seconds / seconds))
        # A level that has only just won may have been lucky, so its bursts grow with the evidence.
        return best, max(1, math.ceil(min(burst_seconds / speed.round_seconds, 2 * speed.rounds)))

    def record(
        self, level: int, *, rounds: int, tokens_per_row: float, seconds: float, setup_seconds: float = 0
    ) -> None:
        """Setting up is the host's call and the drafter's catching up. It adds to a trial's cost, not to a speed."""
        best, speed = self._best(), self._speeds[level]
        # A trial forgets its level's old speed: the text or the load may have changed since. The very first burst,
        # which often waits for memory, is forgotten too.
        kept = math.exp(-rounds / _MEMORY_ROUNDS) if level == best and self._bursts > 1 else 0
        self._bursts += 1
        self._clock += seconds + setup_seconds
        self._speeds[level] = _Speed(
            kept * speed.tokens + tokens_per_row,
            kept * speed.seconds + seconds,
            kept * speed.rounds + rounds,
            self._clock,
        )

        changed = self._best() != best
        if changed:
            self._patience = _LEAST_PATIENCE
        elif level != best:
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
        else:
            return
        self._next_trial = self._clock + self._patience * (setup_seconds + seconds * min(1, _TRIAL_ROUNDS / rounds))

    def _best(self) -> int:
        return max(self._speeds, key=lambda level: self._speeds[level].rate)

    def _affordable(self, level: int) -> bool:
        """A short job should not wait for programs that it could never earn back."""
        return self.is_compiled(level) or self._clock >= self._compile_seconds
