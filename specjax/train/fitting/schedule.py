"""How far along training is: by its steps, or by the time that --minutes leaves for it."""

import dataclasses

_LEAST_LEARNING_SHARE = 0.25  # of --minutes, however long compiling and writing took
_MOST_CLOSING_SHARE = 0.4


@dataclasses.dataclass(frozen=True)
class Closing:
    """The work that follows the last step."""

    seconds: float
    steps: float  # what grows with the model, as so many training steps


class Schedule:
    """Made once all has compiled, so that `progress` goes from where it is to 1 over time that is spent on steps."""

    def __init__(self, progress: float, steps: int, now: float, budget: float, closing: Closing) -> None:
        self.progress = progress
        self._steps = steps
        self._budget = budget
        self._closing = closing
        self._began = now
        self._now = now
        self._taken = 0
        self._earliest_end = now + (1 - progress) * _LEAST_LEARNING_SHARE * budget

    def advance(self, step: int, now: float) -> None:
        """After `step` steps in all."""
        self._taken += 1
        closing = self._closing.seconds + self._closing.steps * (now - self._began) / self._taken
        end = max(self._budget - min(closing, _MOST_CLOSING_SHARE * self._budget), self._earliest_end)
        # The step used this share of the time that was left.
        used = (now - self._now) / max(end - self._now, 1e-9)
        self.progress = min(max(step / self._steps, self.progress + (1 - self.progress) * used), 1.0)
        self._now = now
