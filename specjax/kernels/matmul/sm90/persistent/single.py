"""A link with a 16-bit weight and one token. With so little to multiply, the wait between links is what counts.

So the token comes through the mailbox, and its result goes there straight from registers. Each block has all of the
token at once, which also lets it take a LayerNorm.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels import sm90
from specjax.kernels.matmul.link import Link
from specjax.kernels.matmul.sm90.formula import activated, norm_factor, squares_of_one
from specjax.kernels.matmul.sm90.persistent import dense, mailbox, pairs, row
from specjax.kernels.matmul.sm90.persistent.plan import Plan, Share
from specjax.kernels.matmul.sm90.persistent.work import Ring, Work
from specjax.kernels.sm80.by_token import activation_of, layer_norm_of, load_token
from specjax.kernels.sm90 import ROWS, store_anyhow

copies_of_stage = dense.copies_of_stage


def buffers(plan: Plan, links: Sequence[Link], tokens: int, dtype: jnp.dtype) -> Any:
    """The token, and then each link's view of the weights."""
    return sm90.overlaid(plgpu.SMEM((plan.token_bytes // 2,), dtype), *dense.weight_views(plan, dtype))


class Multiplier(dense.Fetcher):
    def __init__(self, work: Work, index: int, buffers: Any) -> None:
        super().__init__(work, buffers[1 + index])
        self.token = buffers[0].at[: work.link.inputs]

    def run(self, share: Share, ring: Ring, count: Array, is_first: Array) -> None:
        """Its one round. `count` stages of the ring have been used before it."""
        self.work.on_request()
        pl.when(~share.is_active)(self.work.on_receipt)
        pl.when(share.is_active)(functools.partial(self._take_band, share, ring, count))

    def _take_band(self, share: Share, ring: Ring, count: Array) -> None:
        work = self.work
        link = work.link
        own = work.rows(share, 0)
        # These are on their way while the token is waited for. The same threads stored a residual from this chain.
        biases = None
        if link.bias is not None:
            biases = [pairs.load(link.bias.at[work.rows(share, half)]) for half in range(link.halves)]
        residual = None if work.residual is None else pairs.load(work.residual.at[0, own])

        factor = self._receive()
        work.on_receipt()
        sums = self._multiply(ring, count)
        y = activated([pairs.of_product(each) for each in sums], None, factor, biases, link.gate)
        if residual is not None:
            y += residual
        y = y.astype(work.out.dtype)
        if link.activation is not None:
            y = activation_of(y, link.activation)
        if work.outbox is not None:
            mailbox.post(work.outbox.at[pl.ds(share.band * (own.size // 2), own.size // 2)], y)
        pairs.store(work.out.at[0, own], y)

    def _receive(self) -> Float[Array, ""] | None:
        """Make the token an operand, with its norm. An RMS norm leaves its `norm_factor` for after the sum."""
        work = self.work
        norm, layer_norm = jax.tree.map(load_token, (work.link.norm, work.link.layer_norm))
        if work.inbox is None:
            store_anyhow(self.token, load_token(work.x.at[0]))
        else:
            mailbox.receive(work.inbox, self.token)
        if layer_norm is not None:
            store_anyhow(self.token, layer_norm_of(self.token, layer_norm))
        factor = None
        if norm is not None:
            factor = norm_factor(squares_of_one(self.token), work.link.inputs, norm.eps)
            store_anyhow(self.token, norm.scaled(load_token(self.token), norm.weight))
        row.swizzle(self.token)
        return factor

    def _multiply(self, ring: Ring, before: Array) -> list[Array]:
        work = self.work
        halves = work.link.halves
        steps = work.link.inputs // work.phase.depth

        def take_step(step: Array, sums: list[Array]) -> list[Array]:
            for half in range(halves):
                count = before + step * halves + half
                weights = self.stage(ring.acquire(count))
                sums[half] = row.add_product(sums[half], self.token.at[work.columns(step)], weights)
                plgpu.wgmma_wait(1)  # for the product before this one, whose stage is then free
                pl.when(count > before)(functools.partial(ring.release, count - 1))
            return sums

        zeros = plgpu.layout_cast(jnp.zeros((ROWS, work.phase.band), jnp.float32), plgpu.Layout.WGMMA)
        sums = [row.finished(each) for each in lax.fori_loop(0, steps, take_step, [zeros] * halves)]
        ring.release(before + steps * halves - 1)
        return sums
