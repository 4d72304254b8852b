"""The training loop."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from specjax.errors import TrainingError
from specjax.train import optimiser
from specjax.train.batches import Batch
from specjax.train.display import Display
from specjax.train.optimiser import Learner
from specjax.train.recipe import Recipe, Tally
from specjax.train.run import Run
from specjax.train.settings import Plan
from specjax.train.teacher import Teacher

type History = list[list[float]]  # for each step its loss, then its accuracy at each depth


def fit[N: nnx.Module](
    recipe: Recipe[N], teacher: Teacher, batches: Sequence[Batch], plan: Plan, run: Run, until: float, display: Display
) -> tuple[N, History]:
    """Train for the plan's epochs or until the run's clock shows `until`, whichever ends first.

    A step's batches depend only on its number, so a resumed run takes the steps that it would have taken.
    """
    learner = _begin(recipe, plan, *teacher(batches[0]))
    step, learner, facts = run.restore(learner) or (0, learner, {"progress": 0.0, "history": []})
    progress, history = facts["progress"], facts["history"]
    per_epoch = math.ceil(len(batches) / plan.accumulate)
    steps, saved_at = plan.epochs * per_epoch, run.seconds

    with display.bar("Training", done=progress) as show:
        while progress < 1:
            began = run.seconds
            epoch, place = divmod(step, per_epoch)
            order = np.random.default_rng([plan.seed, epoch]).permutation(len(batches))
            chosen = [batches[index] for index in order[place * plan.accumulate :][: plan.accumulate]]
            parts = (optimiser.gradients(recipe, learner.network, *teacher(batch)) for batch in chosen)
            sums, tally = functools.reduce(optimiser.add, parts)
            finite, tally = jax.device_get((optimiser.are_finite((sums, tally)), tally))
            if not finite:
                raise diverged(f"at step {step + 1}")
            # Only now are these weights known to be good.
            if run.seconds - saved_at >= plan.save_seconds:
                run.save(step, learner, {"progress": progress, "history": history})
                saved_at = run.seconds

            rate = plan.learning_rate * optimiser.rate_share(progress)
            learner = optimiser.update(type(recipe), learner, sums, float(tally.slots[0]), rate)
            history.append([round(float(value), 4) for value in (tally.mean_loss, *tally.accuracy[:, 0])])
            step += 1
            # The step used this share of the time that was left.
            by_clock = progress + (1 - progress) * (run.seconds - began) / max(until - began, 1e-9)
            progress = min(max(step / steps, by_clock), 1.0)
            loss, *accuracy = np.mean(history[-20:], axis=0)
            show(progress, f"step {step}, loss {loss:.3f}, accuracy {' '.join(f'{a:.0%}' for a in accuracy)}")
    return learner.network, history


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


@functools.partial(jax.jit, static_argnames="plan")
def _begin(recipe: Recipe, plan: Plan, batch: Batch, states: jax.Array) -> Learner:
    return Learner.create(recipe, recipe.create(plan, jax.random.key(plan.seed), batch, states))
