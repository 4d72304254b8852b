"""A link with a 16-bit weight and one token. With so little to multiply, the wait between links is what counts.

So the token comes through the mailbox, and its result goes there straight from registers. Each block has all of the
token at once, which also lets it take a LayerNorm.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.kernels import sm90
from specjax.kernels.matmul.link import Link
from specjax.kernels.matmul.sm90.formula import activated, norm_factor, squares_of_one
from specjax.kernels.matmul.sm90.persistent import dense, mailbox, pairs
from specjax.kernels.matmul.sm90.persistent.plan import Plan, Share
from specjax.kernels.matmul.sm90.persistent.work import Ring, Work, spread
from specjax.kernels.sm80.by_token import activation_of, layer_norm_of, load_token
from specjax.kernels.sm90 import ROWS, Ref, store_anyhow

_MATRIX = plgpu.Layout.WGMMA
_PART = 128  # inputs that are loaded into registers while as many are multiplied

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
        products = [plgpu.ACC((ROWS, own.size), jnp.float32)] * link.halves
        sums = pl.run_scoped(functools.partial(self._multiply, ring, count), *products)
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
        """Have the token in shared memory, with its norm. An RMS norm leaves its `norm_factor` for after the sum."""
        work = self.work
        norm, layer_norm = jax.tree.map(load_token, (work.link.norm, work.link.layer_norm))
        if work.inbox is None:
            store_anyhow(self.token, load_token(work.x.at[0]))
        else:
            mailbox.receive(work.inbox, self.token)
        if layer_norm is not None:
            store_anyhow(self.token, layer_norm_of(self.token, layer_norm))
        if norm is None:
            return None
        factor = norm_factor(squares_of_one(self.token), work.link.inputs, norm.eps)
        store_anyhow(self.token, norm.scaled(load_token(self.token), norm.weight))
        return factor

    def _multiply(self, ring: Ring, before: Array, *products: Ref) -> list[Array]:
        """The token is in every row of the left operand, which comes from registers."""
        work = self.work
        halves = len(products)
        depth = work.phase.depth
        steps = work.link.inputs // depth
        part = math.gcd(depth, _PART)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            first = before + step * halves
            stages = [self.stage(ring.acquire(first + half)) for half in range(halves)]
            for start in range(0, depth, part):
                inputs = self.token.at[pl.ds(step * depth + start, part)]
                loaded = plgpu.load(inputs, layout=_MATRIX.reduce(0), optimized=False)
                operand = spread(loaded, (ROWS, part), 1, _MATRIX)
                for product, stage in zip(products, stages, strict=True):
                    plgpu.wgmma(product, operand, stage.at[:, start : start + part].transpose((1, 0)))
                plgpu.wgmma_wait(halves)  # for the part before this one
                if start == 0:
                    pl.when(step > 0)(functools.partial(self._release, ring, first - halves))

        sums = [product[...] for product in products]
        self._release(ring, before + (steps - 1) * halves)
        return sums

    def _release(self, ring: Ring, first: Array) -> None:
        for half in range(self.work.link.halves):
            ring.release(first + half)
