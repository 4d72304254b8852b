"""A link with a 16-bit weight. The tokens are the left operand, so that a band can be as narrow as it takes.

That operand always has 64 rows. Those past the last token are whatever follows in shared memory, which stays in its own
rows of the product and is never stored.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specjax.kernels import l2, sm90
from specjax.kernels.matmul.link import Link
from specjax.kernels.matmul.sm90.formula import activated, no_squares, norm_factor
from specjax.kernels.matmul.sm90.persistent.plan import Plan, Share
from specjax.kernels.matmul.sm90.persistent.work import Ring, Work, spread
from specjax.kernels.sm90 import BY_ROW, ROWS, SWIZZLED, Ref, store_anyhow

_MATRIX = plgpu.Layout.WGMMA
_BIAS_COPY = 128  # a copy is a multiple of this many bytes, so it takes more than a band


class Buffers(NamedTuple):
    rings: Any  # each link's view of the tokens, and then each link's view of the weights
    results: Any  # each link's [ROWS, band]
    squares: Ref
    biases: Ref  # None if no link has one
    tokens_ready: Ref
    residual_ready: Ref
    bias_ready: Ref


def buffers(plan: Plan, links: Sequence[Link], tokens: int, dtype: jnp.dtype) -> Buffers:
    operand = functools.partial(plgpu.SMEM, dtype=dtype, transforms=SWIZZLED)
    token_views = [operand(((phase.slots - 1) * tokens + ROWS, phase.depth)) for phase in plan.phases]
    return Buffers(
        rings=sm90.overlaid(*token_views, *weight_views(plan, dtype)),
        results=sm90.overlaid(*(plgpu.SMEM((ROWS, phase.band), dtype) for phase in plan.phases)),
        squares=plgpu.SMEM((ROWS,), jnp.float32),
        biases=plgpu.SMEM((2, _BIAS_COPY), dtype) if any(link.bias is not None for link in links) else None,
        tokens_ready=plgpu.Barrier(num_barriers=max(phase.slots for phase in plan.phases)),
        residual_ready=plgpu.Barrier(),
        bias_ready=plgpu.Barrier(num_barriers=2),
    )


def weight_views(plan: Plan, dtype: jnp.dtype) -> list[Any]:
    """Each link's view of the ring, which follows the tokens."""
    before = plgpu.SMEM((plan.token_bytes,), jnp.uint8)
    shapes = [(plan.stages, plan.stage_bytes // (2 * phase.depth), phase.depth) for phase in plan.phases]
    return [(before, plgpu.SMEM(shape, dtype, transforms=SWIZZLED)) for shape in shapes]


def copies_of_stage(link: Link) -> int:
    return 1


def stores_of_band(tokens: int) -> int:
    return 1


class Fetcher:
    def __init__(self, work: Work, view: Any) -> None:
        self.work = work
        self._stages = view[1]

    def stage(self, index: Array) -> Ref:
        return self._stages.at[index, : self.work.phase.band]

    def fetch_stage(self, share: Share, step: Array, half: int, ring: Ring, count: Array) -> None:
        source = self.work.link.weight.at[self.work.rows(share, half), self.work.columns(step)]
        l2.copy_once(source, self.stage(ring.stage(count)), ring.barrier(ring.ready, count))


class Multiplier(Fetcher):
    def __init__(self, work: Work, index: int, buffers: Buffers) -> None:
        super().__init__(work, buffers.rings[len(work.plan.phases) + index])
        self.buffers = buffers
        self.tokens = buffers.rings[index]
        self.result = buffers.results[index]
        self.padded = 8 * pl.cdiv(work.x.shape[0], 8)

    def run(self, share: Share, ring: Ring, count: Array, is_first: Array) -> None:
        """One round. `count` stages of the ring have been used before it."""
        work = self.work

        @pl.when(share.is_active)
        def _() -> None:
            for half in range(work.link.halves if work.link.bias is not None else 0):
                source = work.link.bias.at[work.rows(share, half, _BIAS_COPY)]
                plgpu.copy_gmem_to_smem(source, self.buffers.biases.at[half], self.buffers.bias_ready.at[half])

        pl.when(is_first)(work.wait_for_inputs)

        @pl.when(share.is_active)
        def _() -> None:
            pl.loop(0, work.phase.slots)(self._fetch_tokens)

        pl.when(is_first)(work.on_request)

        @pl.when(share.is_active)
        def _() -> None:
            if work.residual is not None:
                source = work.residual.at[work.tokens(self.padded), work.rows(share, 0)]
                plgpu.copy_gmem_to_smem(source, self.result.at[: self.padded], self.buffers.residual_ready)
            products = [plgpu.ACC((ROWS, work.phase.band), jnp.float32)] * work.link.halves
            self._finish(share, pl.run_scoped(functools.partial(self._multiply, ring, count), *products))

    def _slot(self, step: Array, rows: int) -> Ref:
        return self.tokens.at[pl.ds(pl.multiple_of(lax.rem(step, self.work.phase.slots) * self.padded, 8), rows)]

    def _tokens_ready(self, step: Array) -> Ref:
        return self.buffers.tokens_ready.at[lax.rem(step, self.work.phase.slots)]

    def _fetch_tokens(self, step: Array) -> None:
        source = self.work.x.at[self.work.tokens(self.padded), self.work.columns(step)]
        plgpu.copy_gmem_to_smem(source, self._slot(step, self.padded), self._tokens_ready(step))

    def _multiply(self, ring: Ring, before: Array, *products: Ref) -> list[Array]:
        work = self.work
        halves = len(products)
        steps = work.link.inputs // work.phase.depth

        def refill(step: Array) -> None:
            later = step + work.phase.slots
            pl.when((step >= 0) & (later < steps))(lambda: self._fetch_tokens(later))

        def take_step(step: Array, squares: Array | None) -> Array | None:
            plgpu.barrier_wait(self._tokens_ready(step))
            if squares is not None:
                squares = work.norm_in_place(self._slot(step, self.padded), step, squares)
            for half, product in enumerate(products):
                count = before + step * halves + half
                weights = self.stage(ring.acquire(count))
                plgpu.wgmma(product, self._slot(step, ROWS), weights.transpose((1, 0)))
                plgpu.wgmma_wait(1)  # for the product before this one, whose operands are then free
                pl.when(count > before)(functools.partial(ring.release, count - 1))
                if half == 0 and steps > work.phase.slots:
                    refill(step - 1)
            return squares

        squares = lax.fori_loop(0, steps, take_step, None if work.link.norm is None else no_squares(self.padded))
        if squares is not None:
            store_anyhow(self.buffers.squares.at[: self.padded], squares.sum(axis=1))
        sums = [product[...] for product in products]
        ring.release(before + steps * halves - 1)
        return sums

    def _finish(self, share: Share, sums: list[Array]) -> None:
        work = self.work
        link = work.link
        shape = sums[0].shape
        factors = None
        if link.norm is not None:
            squares = plgpu.load(self.buffers.squares, layout=BY_ROW, optimized=False)
            factors = spread(norm_factor(squares, link.inputs, link.norm.eps), shape, 0, _MATRIX)
        biases = None
        if link.bias is not None:
            biases = []
            for half in range(link.halves):
                plgpu.barrier_wait(self.buffers.bias_ready.at[half])
                bias = plgpu.load(self.buffers.biases.at[half, : shape[1]], layout=_MATRIX.reduce(0), optimized=False)
                biases.append(spread(bias.astype(jnp.float32), shape, 1, _MATRIX))
        y = activated(sums, None, factors, biases, link.gate)
        if work.residual is not None:
            plgpu.barrier_wait(self.buffers.residual_ready)
            y += plgpu.load(self.result, layout=_MATRIX, optimized=False)
        store_anyhow(self.result, y.astype(self.result.dtype))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.result.at[: work.out.shape[0]], work.out.at[:, work.rows(share, 0)])
        work.announce()
