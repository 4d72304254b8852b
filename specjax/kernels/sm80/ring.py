"""Buffers in shared memory that a warpgroup fills in turn, ahead of the steps that read them."""

import functools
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

    def take_all[T](self, fetch: Fetch, read: Callable[[Int[Array, ""], T], T], carry: T) -> T:
        """A loop of `take`, for a static number of steps. `read` gets each one's stage.

        The last steps, which fetch nothing, have a loop of their own. The others then copy with no condition, which
        saves a few percent.
        """
        assert isinstance(self.steps, int)
        ahead = self.stages - 1

        def one_step(fetches: bool, step: Int[Array, ""], carry: T) -> T:
            copies.wait_for_groups(self.stages - 2)
            if fetches:
                fetch(step + ahead, lax.rem(step + ahead, self.stages))
            copies.end_group()
            return read(lax.rem(step, self.stages), carry)

        if fetching := max(self.steps - ahead, 0):
            carry = lax.fori_loop(0, fetching, functools.partial(one_step, True), carry)
        return lax.fori_loop(fetching, self.steps, functools.partial(one_step, False), carry)

    def _start(self, step: Int[Array, ""], fetch: Fetch) -> None:
        pl.when(step < self.steps)(lambda: fetch(step, lax.rem(step, self.stages)))
        copies.end_group()
