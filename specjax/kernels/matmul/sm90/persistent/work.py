"""What the warpgroups of a block are given for one link."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import lax
from jaxtyping import Array

from specjax.kernels.matmul.sm90.formula import add_squares
from specjax.kernels.matmul.sm90.persistent.plan import Phase, Plan, Share
from specjax.kernels.sm90 import EIGHT_ROWS, Ref


class Ring(NamedTuple):
    """The barriers of one multiplier's stages. Its count of stages runs on from one link to the next."""

    ready: Ref
    used: Ref
    stages: int
    multiplier: Array

    def stage(self, count: Array) -> Array:
        return lax.rem(count, self.stages)

    def barrier(self, barriers: Ref, count: Array) -> Ref:
        return barriers.at[self.multiplier * self.stages + self.stage(count)]

    def acquire(self, count: Array) -> Array:
        self.wait_until_ready(count)
        return self.stage(count)

    def release(self, count: Array) -> None:
        plgpu.barrier_arrive(self.barrier(self.used, count))

    def wait_until_ready(self, count: Array) -> None:
        plgpu.barrier_wait(self.barrier(self.ready, count))

    def wait_until_used(self, count: Array) -> None:
        plgpu.barrier_wait(self.barrier(self.used, count))


class Work(NamedTuple):
    link: Any  # a `Link` of references
    plan: Plan
    phase: Phase
    block: Array
    x: Ref
    residual: Ref | None
    out: Ref
    inbox: Ref | None  # where the mailbox has `x`, and `out`
    outbox: Ref | None
    norm_weights: Ref | None  # in shared memory
    wait_for_inputs: Callable[[], None]
    on_request: Callable[[], None]  # follows the first copies of a round's tokens
    on_receipt: Callable[[], None]  # follows the taking of a token from the mailbox
    announce: Callable[[], None]  # follows each copy to `out`

    def share(self, turn: Array | int, multiplier: Array) -> Share:
        return self.plan.share(self.phase, self.link.inputs, turn, self.block, multiplier)

    def rows(self, share: Share, half: int, size: int | None = None) -> pl.Slice:
        return pl.Slice(half * self.link.outputs + share.band * self.phase.band, size or self.phase.band)

    def columns(self, step: Array) -> pl.Slice:
        return pl.Slice(step * self.phase.depth, self.phase.depth)

    def tokens(self, count: int) -> pl.Slice:
        """The offset is computed, since a fixed slice may not overshoot a short group."""
        return pl.Slice(pl.multiple_of(self.block * 0, 8), count)

    def norm_in_place(self, tokens: Ref, step: Array, squares: Array) -> Array:
        """Scale a step's tokens by the norm's weight, and add their squares."""
        assert self.norm_weights is not None
        plain = plgpu.load(tokens, layout=EIGHT_ROWS, optimized=False)
        weights = plgpu.load(self.norm_weights.at[step], layout=EIGHT_ROWS.reduce(0), optimized=False)
        tokens[...] = self.link.norm.scaled(plain, spread(weights, plain.shape, 1, EIGHT_ROWS))
        plgpu.commit_smem()
        return add_squares(squares, plain)


def spread(vector: Array, shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)
