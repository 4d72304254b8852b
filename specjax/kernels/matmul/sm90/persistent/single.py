"""A link with a 16-bit weight and one token. With so little to multiply, the wait between links is what counts.

So the token comes through the mailbox, and its result goes there straight from registers. Each block has all of the
token at once, which also lets it take a LayerNorm.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.kernels.matmul.link import Link
from specjax.kernels.matmul.sm90.formula import activated
from specjax.kernels.matmul.sm90.persistent import dense, mailbox
from specjax.kernels.matmul.sm90.persistent.plan import Plan, Share
from specjax.kernels.matmul.sm90.persistent.work import Ring, Work, spread
from specjax.kernels.sm80.by_token import activation_of, layer_norm_of, load_token
from specjax.kernels.sm90 import EIGHT_ROWS, Ref, store_anyhow

_MATRIX = plgpu.Layout.WGMMA

copies_of_stage = dense.copies_of_stage
stores_of_band = dense.stores_of_band


class Buffers(NamedTuple):
    rings: Any
    token: Ref
    squares: Ref


def buffers(plan: Plan, links: Sequence[Link], tokens: int, dtype: jnp.dtype) -> Buffers:
    shared = dense.buffers(plan, links, tokens, dtype)
    return Buffers(shared.rings, plgpu.SMEM((max(link.inputs for link in links),), dtype), shared.squares)


class Multiplier(dense.Steps):
    def __init__(self, work: Work, index: int, buffers: Buffers) -> None:
        super().__init__(work, index, buffers.rings, buffers.squares)
        self.token = buffers.token.at[: work.link.inputs]

    def run(self, share: Share, ring: Ring, count: Array, is_first: Array) -> None:
        """One round. `count` stages of the ring have been used before it."""
        work = self.work

        @pl.when(is_first)
        def _() -> None:
            work.on_request()
            work.wait_for_norm()

        pl.when(share.is_active)(functools.partial(self._take_band, share, ring, count, is_first))

    def take_tokens(self, step: Array, squares: Array | None) -> Array | None:
        work = self.work
        part = plgpu.load(self.token.at[work.columns(step)], layout=EIGHT_ROWS.reduce(0), optimized=False)
        return work.lay_out(spread(part, (8, len(part)), 1, EIGHT_ROWS), self.slot(step, 8), step, squares)

    def _take_band(self, share: Share, ring: Ring, count: Array, is_first: Array) -> None:
        work = self.work
        link = work.link
        own = work.rows(share, 0)
        # These are on their way while the token is waited for. The same threads stored a residual from this chain.
        biases = None
        if link.bias is not None:
            biases = [_load_band(link.bias.at[work.rows(share, half)]) for half in range(link.halves)]
        residual = None if work.residual is None else _load_band(work.residual.at[0, own])
        pl.when(is_first)(self._receive)

        sums = self.multiply(ring, count)
        widened = functools.partial(_widened, shape=sums[0].shape)
        y = activated(sums, None, self.norm_factors(), jax.tree.map(widened, biases), link.gate)
        if residual is not None:
            y += widened(residual)
        y = y.astype(work.out.dtype)
        if link.activation is not None:
            y = activation_of(y, link.activation)
        letter = None if work.outbox is None else work.outbox.at[pl.ds(share.band * (own.size // 2), own.size // 2)]
        mailbox.post(y, work.out.at[0, own], letter)

    def _receive(self) -> None:
        work = self.work
        norm = jax.tree.map(load_token, work.link.layer_norm)
        if work.inbox is None:
            store_anyhow(self.token, load_token(work.x.at[0]))
        else:
            mailbox.receive(work.inbox, self.token)
        if norm is not None:
            store_anyhow(self.token, layer_norm_of(self.token, norm))


def _load_band(vector: Ref) -> Float[Array, " band"]:
    return plgpu.load(vector, layout=_MATRIX.reduce(0), optimized=False)


def _widened(vector: Float[Array, " band"], shape: tuple[int, ...]) -> Float[Array, "64 band"]:
    return spread(vector.astype(jnp.float32), shape, 1, _MATRIX)
