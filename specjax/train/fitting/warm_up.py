"""The programs of a training step, compiled from their shapes alone: before there is any data, if need be."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Lowered, Traced

from specjax.train.data.batches import Batch
from specjax.train.data.teacher import Teacher
from specjax.train.fitting import optimiser
from specjax.train.fitting.arithmetic import matmul_operations
from specjax.train.fitting.compiler import Compiler, Program
from specjax.train.fitting.optimiser import Learner
from specjax.train.recipes.recipe import RANKS, Recipe, Tally
from specjax.train.settings import Plan


class WarmUp:
    def __init__(self, compiler: Compiler, recipe: Recipe, teacher: Teacher, plan: Plan) -> None:
        self._compiler = compiler
        self._recipe = recipe
        self._teacher = teacher
        self._plan = plan

    def states(self, widths: Collection[int]) -> list[Program]:
        return [self._start("states", self._states, width) for width in widths]

    def steps(self, widths: Collection[int]) -> list[Program]:
        start = self._compiler.start
        return [
            *(self._start("gradients", self._gradients, width) for width in widths),
            start("update", self._update),
            start("finite", lambda: optimiser.are_finite.lower(self._sums)),
            *([start("add", lambda: optimiser.add.lower(self._sums, self._sums))] if self._plan.accumulate > 1 else []),
        ]

    def begin(self, width: int) -> Program:
        lower = functools.partial(optimiser.begin.lower, self._recipe, self._plan, *self._inputs(width))
        return self._compiler.start(("begin", width), lower)

    def operations(self, width: int, *, with_target: bool) -> int:
        """Of the matmuls that a batch takes. Tracing is free once its programs have compiled."""
        programs = [self._gradients(width), *([self._states(width)] if with_target else [])]
        return sum(matmul_operations(program.jaxpr.jaxpr) for program in programs)

    @functools.cached_property
    def learner(self) -> Learner:
        """Only its shapes."""
        inputs = self._inputs(self._plan.max_length)
        return self._on_every_device(optimiser.begin.eval_shape(self._recipe, self._plan, *inputs))

    @functools.cached_property
    def _sums(self) -> tuple[list[jax.Array], Tally]:
        by_depth = np.empty(self._plan.depth, np.float32)
        tally = Tally(by_depth, by_depth, np.empty((self._plan.depth, RANKS), np.float32))  # type: ignore[arg-type]
        return self._on_every_device((optimiser.trained_weights(self._recipe, self.learner.network), tally))

    def _start(self, name: str, trace: Callable[[int], Traced], width: int) -> Program:
        return self._compiler.start((name, width), lambda: trace(width).lower())

    def _states(self, width: int) -> Traced:
        return self._teacher.trace(self._inputs(width)[0])

    def _gradients(self, width: int) -> Traced:
        return optimiser.gradients.trace(self._recipe, self.learner.network, *self._inputs(width))

    def _update(self) -> Lowered:
        return optimiser.update.lower(type(self._recipe), self.learner, self._sums[0], 1.0, 1.0)

    def _inputs(self, width: int) -> tuple[Batch, jax.ShapeDtypeStruct]:
        target = self._teacher.target
        shape = (self._plan.rows[width], width)
        by_row: Any = functools.partial(jax.ShapeDtypeStruct, sharding=self._teacher.by_row)
        states = by_row((*shape, len(self._teacher.taps), target.config.hidden_size), target.dtype)
        return Batch(by_row(shape, np.int32), by_row(shape, np.bool_)), states

    def _on_every_device[T](self, tree: T) -> T:
        everywhere = NamedSharding(self._teacher.by_row.mesh, PartitionSpec())
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere), tree)
