"""A link with a quantized weight, which is the left operand, since that one can come from registers.

A band is then always 64 rows, too few bands to fill the card. So a team of warpgroups shares a band's inputs, and adds
up its products through shared memory. Places past the last token hold zeros, which are never stored.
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
from specjax.kernels.matmul.sm90 import codes as sm90_codes
from specjax.kernels.matmul.sm90.formula import activated, no_squares, norm_factor
from specjax.kernels.matmul.sm90.persistent.plan import Plan, Share, groups_of_step, is_grouped
from specjax.kernels.matmul.sm90.persistent.work import Ring, Work, spread
from specjax.kernels.sm90 import BY_ROW, EIGHT_ROWS, ROWS, SWIZZLED, Ref, store_anyhow, swizzled

_MATRIX = plgpu.Layout.WGMMA


class Buffers(NamedTuple):
    """Each has a first axis for the multiplier."""

    words: Any  # each link's view of the ring, [tiles, ROWS, words of a step]
    tokens: Any  # each link's view, [slots, tokens, depth], and then the products, [halves, tokens, ROWS]
    scales: Ref  # [stages, groups, ROWS], or [halves, 1, ROWS] for those of whole rows
    zeros: Ref  # or None, as are the biases and a cluster's meetings where there are none
    biases: Ref  # [halves, ROWS]
    squares: Ref  # [ROWS]
    result: Ref  # [8, ROWS]
    tokens_ready: Ref
    residual_ready: Ref
    vectors_ready: Ref
    block_meetings: Ref
    cluster_meetings: Ref


def buffers(plan: Plan, links: Sequence[Any], tokens: int, dtype: jnp.dtype) -> Buffers:
    def each(dtype: Any, *shape: int, transforms: tuple[Any, ...] = ()) -> Any:
        return plgpu.SMEM((plan.multipliers, *shape), dtype, transforms=transforms)

    weight = links[0].weight
    word_views = []
    token_views = []
    for phase in plan.phases:
        width = phase.depth * weight.bits // 16
        tiles = plan.stages * plan.stage_bytes // (2 * ROWS * width)
        word_views.append(each(weight.codes.dtype, tiles, ROWS, width, transforms=swizzled(width)))
        slots = plan.token_bytes // (2 * tokens * phase.depth)
        token_views.append(each(dtype, slots, tokens, phase.depth, transforms=SWIZZLED))
    products = each(jnp.float32, plan.token_bytes // (4 * tokens * ROWS), tokens, ROWS)
    groups = max(groups_of_step(link.weight, phase.depth) for link, phase in zip(links, plan.phases, strict=True))
    scales = (plan.stages, groups, ROWS) if is_grouped(weight) else (2, 1, ROWS)
    meetings: dict[str, Any] = {"num_barriers": 2, "num_arrivals": plan.multipliers}
    return Buffers(
        words=sm90.overlaid(*word_views),
        tokens=sm90.overlaid(*token_views, products),
        scales=each(weight.scales.dtype, *scales),
        zeros=None if weight.zeros is None else each(weight.zeros.dtype, *scales),
        biases=each(dtype, 2, ROWS) if any(link.bias is not None for link in links) else None,
        squares=each(jnp.float32, ROWS),
        result=each(dtype, 8, ROWS),
        tokens_ready=plgpu.Barrier(num_barriers=plan.multipliers * max(phase.slots for phase in plan.phases)),
        residual_ready=plgpu.Barrier(num_barriers=plan.multipliers),
        vectors_ready=plgpu.Barrier(num_barriers=4 * plan.multipliers),
        block_meetings=plgpu.Barrier(**meetings),
        cluster_meetings=plgpu.ClusterBarrier(collective_axes=("rank",), **meetings) if plan.cluster > 1 else None,
    )


def copies_of_stage(link: Any) -> int:
    return 3 if is_grouped(link.weight) else 1


def stores_of_band(tokens: int) -> int:
    return pl.cdiv(tokens, 8)


class Multiplier:
    def __init__(self, work: Work, index: int, buffers: Buffers) -> None:
        self.work = work
        self.buffers = buffers
        self.weight = work.link.weight
        self.words = buffers.words[index]
        self.tokens = buffers.tokens[index]
        self.products = buffers.tokens[len(work.plan.phases)]
        self.padded = self.tokens.shape[2]
        self.group = work.link.inputs // self.weight.scales.shape[0]

    def _tile(self, ring: Ring, stage: Array) -> Ref:
        return self.words.at[ring.multiplier, stage * (self.words.shape[1] // ring.stages)]

    def fetch_stage(self, share: Share, step: Array, half: int, ring: Ring, count: Array) -> None:
        rows = self.work.rows(share, half)
        stage = ring.stage(count)
        ready = ring.barrier(ring.ready, count)
        width = self.words.shape[-1]
        l2.copy_once(self.weight.codes.at[rows, pl.ds(step * width, width)], self._tile(ring, stage), ready)
        if is_grouped(self.weight):
            groups = self.work.phase.depth // self.group
            for source, buffer in ((self.weight.scales, self.buffers.scales), (self.weight.zeros, self.buffers.zeros)):
                target = buffer.at[ring.multiplier, stage, :groups]
                l2.copy_once(source.at[pl.ds(step * groups, groups), rows], target, ready)

    def run(self, share: Share, ring: Ring, count: Array, is_first: Array) -> None:
        """One round. `count` stages of the ring have been used before it."""
        work = self.work
        own = ring.multiplier
        team = work.phase.workers.blocks * work.phase.workers.threads
        first_token = 8 * share.worker
        finishes = share.is_active & (first_token < work.out.shape[0])

        @pl.when(finishes)
        def _() -> None:
            for source, target, ready in self._vectors(share, own):
                plgpu.copy_gmem_to_smem(source, target, ready)

        pl.when(is_first)(work.wait_for_inputs)

        @pl.when(share.is_active)
        def _() -> None:
            ahead = jnp.minimum(share.first + work.phase.slots, share.last)
            pl.loop(share.first, ahead)(functools.partial(self._fetch_tokens, own))

        pl.when(is_first)(work.on_request)

        @pl.when(share.is_active)
        def _() -> None:
            self._fetch_residual(share, own, first_token)
            products = [plgpu.ACC((ROWS, self.padded), jnp.float32)] * work.link.halves
            pl.run_scoped(functools.partial(self._multiply, share, ring, count), *products)

        self._meet(0)

        @pl.when(finishes)
        def _() -> None:
            for _, _, ready in self._vectors(share, own):
                plgpu.barrier_wait(ready)

            @pl.loop(first_token, work.out.shape[0], step=8 * team)
            def finish_eight(token: Array) -> None:
                self._finish(share, own, token)
                self._fetch_residual(share, own, token + 8 * team)

        self._meet(1)  # before the products are overwritten, or end with their block

    def _meet(self, index: int) -> None:
        is_local = self.work.phase.workers.blocks == 1
        meetings = self.buffers.block_meetings if is_local else self.buffers.cluster_meetings
        plgpu.commit_smem()
        plgpu.barrier_arrive(meetings.at[index])
        plgpu.barrier_wait(meetings.at[index])

    def _vectors(self, share: Share, own: Array) -> list[tuple[Ref, Ref, Ref]]:
        """The copies of what is applied after the sum, each with its barrier."""
        pairs = []
        for half in range(self.work.link.halves):
            rows = self.work.rows(share, half)
            if not is_grouped(self.weight):
                pairs.append((self.weight.scales.at[:, rows], self.buffers.scales.at[own, half]))
            if self.work.link.bias is not None:
                pairs.append((self.work.link.bias.at[rows], self.buffers.biases.at[own, half]))
        return [(*pair, self.buffers.vectors_ready.at[4 * own + nth]) for nth, pair in enumerate(pairs)]

    def _slot(self, own: Array, step: Array) -> tuple[Ref, Ref]:
        """A step's tokens, and their barrier."""
        most = max(phase.slots for phase in self.work.plan.phases)
        slot = lax.rem(step, self.work.phase.slots)
        return self.tokens.at[own, slot], self.buffers.tokens_ready.at[own * most + slot]

    def _fetch_tokens(self, own: Array, step: Array) -> None:
        source = self.work.x.at[self.work.tokens(self.padded), self.work.columns(step)]
        plgpu.copy_gmem_to_smem(source, *self._slot(own, step))

    def _window(self, ref: Ref, share: Share, token: Array) -> Ref:
        return ref.at[pl.ds(token, min(ref.shape[0], 8)), self.work.rows(share, 0)]

    def _fetch_residual(self, share: Share, own: Array, token: Array) -> None:
        residual = self.work.residual
        if residual is None:
            return

        @pl.when(token < residual.shape[0])
        def _() -> None:
            source = self._window(residual, share, token)
            target = self.buffers.result.at[own, : source.shape[0]]
            plgpu.copy_gmem_to_smem(source, target, self.buffers.residual_ready.at[own])

    def _operand(self, words: Array, own: Array, stage: Array, column: int) -> Array:
        """A span of the weight, which starts at this column of the step."""
        dtype = self.tokens.dtype
        codes = sm90_codes.decode(words, self.weight.kind, dtype)
        if not is_grouped(self.weight):
            return codes
        pieces = []
        for start in range(0, codes.shape[1], self.group):
            piece = codes[:, start : start + self.group]
            zeros, scales = (
                plgpu.load(buffer.at[own, stage, (column + start) // self.group], layout=BY_ROW, optimized=False)
                for buffer in (self.buffers.zeros, self.buffers.scales)
            )
            piece -= spread(sm90_codes.biased(zeros, dtype), piece.shape, 0, _MATRIX)
            pieces.append(piece * spread(scales.astype(jnp.float32).astype(dtype), piece.shape, 0, _MATRIX))
        return jnp.concatenate(pieces, axis=1)

    def _multiply(self, share: Share, ring: Ring, before: Array, *products: Ref) -> None:
        work = self.work
        own = ring.multiplier
        span = self.weight.span
        spans = work.phase.depth // span
        size = span * self.weight.bits // 16

        # A step can start while the last one's product runs, unless both need the same registers.
        overlaps = len(products) * spans > 1

        def refill(step: Array) -> None:
            later = step + work.phase.slots
            pl.when(later < share.last)(lambda: self._fetch_tokens(own, later))

        def take_step(step: Array, squares: Array | None) -> Array | None:
            tokens, ready = self._slot(own, step)
            plgpu.barrier_wait(ready)
            if squares is not None:
                squares = work.norm_in_place(tokens, step, squares)
            for half, product in enumerate(products):
                count = before + (step - share.first) * len(products) + half
                stage = ring.acquire(count)
                words = plgpu.load(self._tile(ring, stage), layout=_MATRIX)
                for nth in range(spans):
                    left = self._operand(words[:, nth * size : (nth + 1) * size], own, stage, nth * span)
                    if nth == spans - 1:
                        plgpu.commit_smem()
                        ring.release(count)
                    plgpu.wgmma(product, left, tokens.at[:, pl.ds(nth * span, span)].transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    if overlaps and half == nth == 0:
                        pl.when(step > share.first)(lambda: refill(step - 1))
            if not overlaps:
                plgpu.wgmma_wait(0)
                refill(step)
            return squares

        squares = None if work.link.norm is None else no_squares(self.padded)
        squares = lax.fori_loop(share.first, share.last, take_step, squares)
        if squares is not None:
            store_anyhow(self.buffers.squares.at[own, : self.padded], squares.sum(axis=1))
        for half, product in enumerate(products):
            y = plgpu.layout_cast(product[...], plgpu.Layout.WGMMA_TRANSPOSED)
            store_anyhow(self.products.at[own, half].transpose((1, 0)), y)

    def _summed(self, buffer: Ref, own: Array, index: tuple[Any, ...], layout: Any) -> Array:
        """Over the team, in the order of its inputs."""
        blocks, threads, _ = self.work.phase.workers
        peers = [plgpu.cluster_ref(buffer, {"rank": rank}) for rank in range(blocks)] if blocks > 1 else [buffer]
        leader = own - lax.rem(own, threads)
        parts = [peer.at[leader + thread, *index] for peer in peers for thread in range(threads)]
        return functools.reduce(jnp.add, [plgpu.load(part, layout=layout, optimized=False) for part in parts])

    def _finish(self, share: Share, own: Array, token: Array) -> None:
        work = self.work
        link = work.link
        eight = pl.ds(token, 8)
        halves = range(link.halves)
        result = self.buffers.result.at[own]

        def by_column(vector: Ref) -> Array:
            loaded = plgpu.load(vector, layout=EIGHT_ROWS.reduce(0), optimized=False)
            return spread(loaded.astype(jnp.float32), result.shape, 1, EIGHT_ROWS)

        factors = None
        if link.norm is not None:
            squares = self._summed(self.buffers.squares, own, (eight,), EIGHT_ROWS.reduce(1))
            factors = spread(norm_factor(squares, link.inputs, link.norm.eps), result.shape, 0, EIGHT_ROWS)
        y = activated(
            [self._summed(self.products, own, (half, eight), EIGHT_ROWS) for half in halves],
            None if is_grouped(self.weight) else [by_column(self.buffers.scales.at[own, half, 0]) for half in halves],
            factors,
            None if link.bias is None else [by_column(self.buffers.biases.at[own, half]) for half in halves],
            link.gate,
        )
        if work.residual is not None:
            plgpu.barrier_wait(self.buffers.residual_ready.at[own])
            y += plgpu.load(result, layout=EIGHT_ROWS, optimized=False)
        store_anyhow(result, y.astype(result.dtype))
        plgpu.commit_smem()
        target = self._window(work.out, share, token)
        plgpu.copy_smem_to_gmem(result.at[: target.shape[0]], target)
        work.announce()
