"""How good a trained drafter is: its figures, and a picture."""

import dataclasses
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from specjax.atomic import replacing
from specjax.train.fitting.fit import History
from specjax.train.stored import VERSION

# Below these, verifying a tree costs more than its drafts save, on any device.
_LEAST_TOKENS_PER_ROUND, _LEAST_ACCURACY = 1.2, 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    version: int = VERSION
    examples: int  # not counting those held out
    tokens: int  # those that the loss falls on
    steps: int
    held_out_loss: float
    held_out_accuracy: list[float]  # by depth, how often the drafter's best token is the target's
    tokens_per_round: float | None = None  # greedy, with the default tree; None with no trials
    decoded_tokens: int = 0
    minutes: float = 0.0
    first_step_seconds: float | None = None  # from the run's start, so with the time that writing its data took
    arithmetic_share: float | None = None  # a step's matmuls, over what a large one reaches; None on a CPU

    @property
    def shortfall(self) -> str | None:
        """Why the drafter is of no use, if it is not."""
        if self.tokens_per_round is None:
            accuracy = self.held_out_accuracy[0]
            words = f"its first guess is right {accuracy:.1%} of the time, and it takes {_LEAST_ACCURACY:.0%}"
            return words if accuracy < _LEAST_ACCURACY else None
        words = f"it gives {self.tokens_per_round:.2f} tokens a round, and it takes {_LEAST_TOKENS_PER_ROUND}"
        return words if self.tokens_per_round < _LEAST_TOKENS_PER_ROUND else None


def draw(report: Report, history: History, path: Path) -> None:
    table = np.array(history)
    window = max(len(table) // 50, 1)
    smooth = np.lib.stride_tricks.sliding_window_view(table, window, axis=0).mean(axis=-1)
    steps = np.arange(window, len(table) + 1)

    figure = Figure(figsize=(11, 4), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    loss.plot(steps, smooth[:, 0], label="training")
    loss.plot(len(table), report.held_out_loss, "o", color="C0", label="held out")
    loss.set(xlabel="step", ylabel="KL divergence from the target", ylim=0)
    for depth, held_out in enumerate(report.held_out_accuracy, 1):
        [line] = accuracy.plot(steps, smooth[:, depth], label=f"depth {depth}")
        accuracy.plot(len(table), held_out, "o", color=line.get_color())
    accuracy.set(xlabel="step", ylabel="accuracy of the best guess", ylim=(0, 1))
    for axes in (loss, accuracy):
        axes.legend(frameon=False)
    if report.tokens_per_round is not None:
        figure.suptitle(f"{report.tokens_per_round:.2f} tokens a round on held-out prompts")
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
