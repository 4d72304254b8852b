"""The training loop."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from specjax.errors import TrainingError
from specjax.train.data.batches import Batch
from specjax.train.data.teacher import States, Teacher
from specjax.train.display import Display
from specjax.train.fitting import optimiser
from specjax.train.fitting.arithmetic import TimedStep
from specjax.train.fitting.schedule import Closing, Schedule
from specjax.train.keys import by_key, from_keys
from specjax.train.recipes.recipe import Recipe, Tally
from specjax.train.run import Run
from specjax.train.settings import Plan

type History = list[list[float]]  # for each step its loss, then its accuracy at each depth


def fit[N: nnx.Module](
    recipe: Recipe[N],
    teacher: Teacher,
    batches: Sequence[Batch],
    plan: Plan,
    run: Run,
    closing: Closing,
    display: Display,
) -> tuple[N, History, list[TimedStep]]:
    """Train for the plan's epochs, or until only the time for `closing` is left, whichever ends first.

    A step's batches depend only on its number, so a resumed run takes the steps that it would have taken.
    """
    learner = optimiser.begin(recipe, plan, *teacher(batches[0]))
    facts: dict[str, Any] = {"step": 0, "progress": 0.0, "history": []}
    if saved := run.restore(by_key(recipe, learner)):
        arrays, facts = saved
        learner = from_keys(recipe, learner, arrays)
    step = facts["step"]
    history = facts["history"]
    per_epoch = math.ceil(len(batches) / plan.accumulate)
    steps = plan.epochs * per_epoch
    schedule = Schedule(facts["progress"], steps, run.seconds, run.budget, closing)
    saved_at = run.seconds
    timed = []

    @functools.lru_cache(maxsize=1)  # a step looks ahead to the next one's
    def batches_of(step: int) -> list[Batch]:
        epoch, place = divmod(step, per_epoch)
        order = _shuffled(len(batches), plan.seed, epoch)
        return [batches[index] for index in order[place * plan.accumulate :][: plan.accumulate]]

    ahead: list[tuple[Batch, States]] = []
    with display.bar("Training", done=schedule.progress) as show:
        while schedule.progress < 1:
            began = run.seconds
            chosen = batches_of(step)
            inputs = itertools.chain(ahead, map(teacher, chosen[len(ahead) :]))
            parts = (optimiser.gradients(recipe, learner.network, *each) for each in inputs)
            sums, tally = functools.reduce(optimiser.add, parts)
            finite = optimiser.are_finite((sums, tally))
            if not plan.on_cpu:  # the device works on this while the host looks at the step, and starts the next
                ahead = [teacher(batches_of(step + 1)[0])]
            finite, tally = jax.device_get((finite, tally))
            if not finite:
                raise diverged(f"at step {step + 1}")
            # Only now are these weights known to be good.
            if run.seconds - saved_at >= plan.save_seconds:
                run.save(by_key(recipe, learner), step=step, progress=schedule.progress, history=history)
                saved_at = run.seconds

            rate = plan.learning_rate * optimiser.rate_share(schedule.progress)
            learner = optimiser.update(type(recipe), learner, sums, float(tally.slots[0]), rate)
            history.append([round(float(value), 4) for value in (tally.mean_loss, *tally.accuracy[:, 0])])
            timed.append(TimedStep([batch.tokens.shape[1] for batch in chosen], run.seconds - began))
            step += 1
            schedule.advance(step, run.seconds)
            loss, *accuracy = np.mean(history[-20:], axis=0)
            shares = " ".join(f"{share:.0%}" for share in accuracy)
            show(schedule.progress, f"step {step}, loss {loss:.3f}, accuracy {shares}")
    if plan.minutes and step >= steps:
        display.say(f"Ended after {plan.epochs} passes over the data (--epochs); more data would use all of --minutes")
    return learner.network, history, timed


def measure(recipe: Recipe, network: nnx.Module, teacher: Teacher, batches: Sequence[Batch]) -> Tally:
    """The gradients are wasted, which costs less than compiling a program without them."""
    tallies = (optimiser.gradients(recipe, network, *teacher(batch))[1] for batch in batches)
    tally = jax.device_get(functools.reduce(optimiser.add, tallies))
    if not math.isfinite(tally.mean_loss):
        raise diverged("on the held-out data")
    return tally


def diverged(where: str) -> TrainingError:
    return TrainingError(
        f"The loss or its gradient is not finite {where}. Any checkpoint from before is kept: "
        "repeat the command with a lower --learning-rate to go on from there."
    )


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
