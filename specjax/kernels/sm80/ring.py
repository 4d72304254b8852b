"""Buffers in shared memory that a warpgroup fills in turn, ahead of the steps that read them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.experimental.pallas as pl
from jax import lax
from jaxtyping import Array, Int

from specjax.kernels.sm80 import copies

type Fetch = Callable[[Int[Array, ""], Int[Array, ""]], None]  # starts the copies of a step, into a stage


class Ring(NamedTuple):
    """Each step's copies are one group. Groups past the last step are empty, so that every wait counts alike."""

    stages: int  # two or more, of which one is read while the others fill
    steps: Int[Array, ""] | int

    def fill(self, fetch: Fetch) -> None:
        pl.loop(0, self.stages - 1)(lambda step: self._start(step, fetch))

    def take(self, step: Int[Array, ""], fetch: Fetch) -> Int[Array, ""]:
        """The stage that now holds this step. The previous step's is given up, to the one `stages - 1` ahead."""
        copies.wait_for_groups(self.stages - 2)
        self._start(step + self.stages - 1, fetch)
        return lax.rem(step, self.stages)

    def _start(self, step: Int[Array, ""], fetch: Fetch) -> None:
        pl.when(step < self.steps)(lambda: fetch(step, lax.rem(step, self.stages)))
        copies.end_group()
