import math

import pytest

from specjax.train.fitting.schedule import Closing, Schedule


def last_step(start, *, budget=240, step_seconds=0.1, steps=10**9, progress=0.0, closing=Closing(5, 50)):  # noqa: B008
    """Its number, and the time at which it ends."""
    schedule = Schedule(progress, steps, start, budget, closing)
    step = 0
    while schedule.progress < 1:
        step += 1
        schedule.advance(step, start + step * step_seconds)
    return step, start + step * step_seconds


@pytest.mark.parametrize("start", [0, 100, 160])
def test_steps_fill_the_time_that_is_left_however_late_they_start(start):
    assert last_step(start)[1] == pytest.approx(240 - 5 - 50 * 0.1, abs=0.11)


@pytest.mark.parametrize(("start", "progress", "seconds"), [(200, 0, 60), (500, 0, 60), (500, 0.5, 30)])
def test_learning_keeps_a_quarter_of_the_time_when_compiling_took_the_rest(start, progress, seconds):
    assert last_step(start, progress=progress)[1] == pytest.approx(start + seconds, abs=0.11)


def test_slow_trials_cannot_take_most_of_the_time():
    assert last_step(0, closing=Closing(5, 10**6))[1] == pytest.approx(0.6 * 240, abs=0.11)


@pytest.mark.parametrize("budget", [240, math.inf])
def test_the_epochs_end_it_if_they_are_done_first(budget):
    assert last_step(100, budget=budget, steps=70)[0] == 70
