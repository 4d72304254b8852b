"""From examples to a drafter's files: compiling, fitting and measuring."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.model.target import Target
from specjax.train.data.batches import Batches, commonest_tokens
from specjax.train.data.cache import Cache
from specjax.train.data.examples import Example
from specjax.train.data.teacher import Teacher
from specjax.train.display import Display
from specjax.train.fitting.arithmetic import TimedStep, arithmetic_share, matmul_rate
from specjax.train.fitting.compiler import Compiler, Program, wait_for
from specjax.train.fitting.fit import History, fit, measure
from specjax.train.fitting.schedule import Closing
from specjax.train.fitting.warm_up import WarmUp
from specjax.train.recipes.dflash import DFlashRecipe, DSparkRecipe
from specjax.train.recipes.eagle import Eagle3Recipe
from specjax.train.recipes.medusa import MedusaRecipe
from specjax.train.recipes.recipe import Recipe
from specjax.train.report import Report
from specjax.train.run import Run
from specjax.train.settings import Plan
from specjax.train.trials import Trials

_RECIPES: dict[str, type[Recipe]] = {
    "eagle3": Eagle3Recipe,
    "medusa": MedusaRecipe,
    "dflash": DFlashRecipe,
    "dspark": DSparkRecipe,
}
# What --minutes keeps for writing the drafter and its plot, and for compiling the trials if that has to wait.
_SAVING_SECONDS, _COMPILING_SECONDS = 5, 60


class Trainer:
    def __init__(
        self, target: Target, plan: Plan, run: Run, cache: Cache, display: Display, compiler: Compiler
    ) -> None:
        self._plan = plan
        self._run = run
        self._display = display
        self._compiler = compiler
        mesh = Mesh(np.array(jax.devices()), ("data",))
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        kind = _RECIPES[plan.kind]
        # The data decides the values of its tokens and their count, and none of its shapes.
        blank: Any = np.arange(plan.draft_vocab, dtype=np.int32)
        self._recipe = jax.device_put(kind(target, blank, 1.0, plan.depth), self._everywhere)
        by_row = NamedSharding(mesh, PartitionSpec("data"))
        states = cache if plan.cache_states else None
        self._teacher = Teacher(self._recipe.target, kind.taps(target.config), by_row, states)
        self._warm_up = WarmUp(compiler, self._recipe, self._teacher, plan)

    def compile_early(self) -> None:
        """An accelerator leaves the host's cores free to compile for every width, before it is known which occur."""
        if not self._plan.on_cpu:
            self._warm_up.states(self._plan.rows)
            self._warm_up.steps(self._plan.rows)
            self._warm_up.begin(self._plan.max_length)

    def train(self, training: list[Example], held_out: list[Example], trials: Trials) -> tuple[Report, History]:
        """The drafter is written to the run's folder."""
        plan, run, display = self._plan, self._run, self._display
        tokens = int(sum(example.taught.sum() for example in training))
        token_ids = commonest_tokens(training, plan.draft_vocab, self._recipe.target.config.vocab_size)
        learnt = jax.device_put({"token_ids": token_ids, "num_tokens": float(tokens)}, self._everywhere)
        recipe = self._recipe.replace(**learnt)
        batches = Batches(training, plan.rows)
        checks = Batches(held_out, plan.rows)
        teacher = self._teacher
        if teacher.cache and not teacher.fits_on_disk(batches):
            display.say(f"The target's states would not fit in {teacher.cache.folder}, so they are not kept")
            teacher = dataclasses.replace(teacher, cache=None)

        display.say(f"{len(training)} examples with {tokens} tokens to learn, and {len(held_out)} held out")
        programs = self._compile_steps(teacher, batches, checks)
        trials_compile_ahead = self._compile_trials(trials)
        wait_for(programs)
        first_step = run.seconds
        display.say(f"Training starts at {first_step / 60:.1f} minutes")
        late = _COMPILING_SECONDS if trials.examples and not trials_compile_ahead else 0
        passes = len(checks) + trials.nodes / math.prod(plan.shapes[-1])
        closing = Closing(_SAVING_SECONDS + late, passes / plan.accumulate)
        network, history, timed = fit(recipe, teacher, batches, plan, run, closing, display)

        tally = measure(recipe, network, teacher, checks)
        recipe.export(network, tally, run.out)
        self._compiler.wait()
        report = Report(
            examples=len(training),
            tokens=tokens,
            steps=len(history),
            held_out_loss=tally.mean_loss,
            held_out_accuracy=tally.accuracy[:, 0].tolist(),
            first_step_seconds=first_step,
            arithmetic_share=self._share(teacher, timed) if timed and not plan.on_cpu else None,
        )
        return report, history

    def _share(self, teacher: Teacher, timed: list[TimedStep]) -> float:
        """Nothing may be compiling. XLA tries kernels on the device then, which can halve the best rate."""
        best_rate = jax.device_count() * matmul_rate(teacher.target.dtype)
        widths = {width for step in timed for width in step.widths}
        operations = {width: self._warm_up.operations(width, with_target=teacher.cache is None) for width in widths}
        return arithmetic_share(timed, operations, best_rate)

    def _compile_steps(self, teacher: Teacher, batches: Batches, checks: Batches) -> list[Program]:
        unseen = {batch.tokens.shape[1] for part in (batches, checks) for batch in part if not teacher.has_kept(batch)}
        return [
            *self._warm_up.states(unseen),
            *self._warm_up.steps({*batches.widths, *checks.widths}),
            self._warm_up.begin(batches.widths[0]),
        ]

    def _compile_trials(self, trials: Trials) -> bool:
        """Whether they can compile while the drafter learns. If so, they have begun to."""
        if not trials.examples or self._recipe.fits_its_tree:
            return False

        def lower() -> jax.stages.Lowered:
            return trials.lower(self._recipe, self._warm_up.learner.network, self._run.work / "blank")

        self._compiler.start("trials", lower)
        return True
