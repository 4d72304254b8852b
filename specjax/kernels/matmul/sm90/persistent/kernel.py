"""The kernel. One warpgroup of each block streams weights into rings, and runs on into the next link's.

The others multiply. They start a link when a counter says that all of its inputs are stored, and by then the rings are
full. So the memory stays busy where separate kernels would drain and start again.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels import l2
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.link import Link
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.sm90.persistent import counters as grid_counters
from specjax.kernels.matmul.sm90.persistent import dense, quantized, single
from specjax.kernels.matmul.sm90.persistent import plan as plans
from specjax.kernels.matmul.sm90.persistent.plan import Plan
from specjax.kernels.matmul.sm90.persistent.work import Ring, Work
from specjax.kernels.sm90 import LANE_PARAMS, Ref

_ZEROS = 128  # that a block stores at once
_FETCHER_REGISTERS, _MULTIPLIER_REGISTERS = 32, 112  # with four multipliers, for which an even split is too little
_PREFETCHED_BYTES = 16 * 2**20  # of the next chain's weights. Attention runs in between, and leaves the memory idle


@lowered_once()
def chain(
    x: Float[Array, "T K"],
    stream: Float[Array, "T H"] | None,
    links: tuple[Link, ...],
    counters: Int[Array, " C"],
    upcoming: tuple[Array, ...],
) -> tuple[tuple[Float[Array, "T _"], ...], Int[Array, " C"]]:
    """Each link's result, and zeros for the next launch to count in. There must be a plan for it."""
    plan = plans.choose(len(x), links)
    assert plan is not None
    norm_weights: list[Any] = [None] * len(links)
    if not plan.is_single:
        links = tuple(_norm_by_step(link, phase.depth) for link, phase in zip(links, plan.phases, strict=True))
        norm_weights = [link.norm and plgpu.SMEM(link.norm.weight.shape, x.dtype) for link in links]
    weight = links[0].weight
    form: Any = quantized if isinstance(weight, QuantizedMatrix) else single if plan.is_single else dense
    stages = plan.multipliers * plan.stages
    scratch: dict[str, Any] = {
        "buffers": form.buffers(plan, links, len(x) + -len(x) % 8, x.dtype),
        "norm_weights": norm_weights,
        "norm_ready": plgpu.Barrier(num_barriers=len(links)),
        "stage_ready": plgpu.Barrier(num_barriers=stages, num_arrivals=form.copies_of_stage(links[0])),
        "stage_used": plgpu.Barrier(num_barriers=stages),
        "tokens_requested": plgpu.Barrier(num_arrivals=plan.multipliers),
        "last_token_taken": plgpu.Barrier(),
        "inputs_ready": plgpu.Barrier(num_arrivals=plan.multipliers),
    }
    outputs = tuple(jax.ShapeDtypeStruct((len(x), link.outputs), x.dtype) for link in links)
    counting = jax.new_ref(counters)
    kind = weight.kind if isinstance(weight, QuantizedMatrix) else x.dtype.name
    *results, zeros = plgpu.kernel(
        lambda *operands, **scratch: _kernel(counting, *operands, **scratch, plan=plan, form=form),
        out_type=(*outputs, jax.ShapeDtypeStruct(counters.shape, counters.dtype)),
        scratch_types=scratch,
        grid=(plan.blocks // plan.cluster,),
        grid_names=("cluster",),
        cluster=(plan.cluster,) if plan.cluster > 1 else (),
        cluster_names=("rank",) if plan.cluster > 1 else (),
        num_threads=plan.multipliers + 1,
        thread_name="warpgroup",
        kernel_name=f"matmul_chain_{kind}_{'_'.join(str(link.outputs) for link in links)}",
        compiler_params=LANE_PARAMS,
    )(x, stream, links, upcoming)
    return tuple(results), zeros


def _norm_by_step(link: Link, depth: int) -> Link:
    return link.replace(norm=jax.tree.map(lambda weight: weight.reshape(-1, depth), link.norm))


def _kernel(
    counters: Ref,
    x: Ref,
    stream: Ref | None,
    links: Sequence[Any],  # `Link`s of references
    upcoming: Sequence[Ref],
    *outputs: Ref,
    buffers: Any,
    norm_weights: list[Ref | None],
    norm_ready: Ref,
    stage_ready: Ref,
    stage_used: Ref,
    tokens_requested: Ref,
    inputs_ready: Ref,
    last_token_taken: Ref,
    plan: Plan,
    form: Any,  # the module for this kind of weight
) -> None:
    *results, zeros = outputs
    block = lax.axis_index("cluster") * plan.cluster + (lax.axis_index("rank") if plan.cluster > 1 else 0)
    warpgroup = lax.axis_index("warpgroup")
    # A prefetch would hold up the last token. In a small chain it is over long before, and must not outlast the chain.
    prefetch_waits = plan.is_single and sum(2 * link.weight.size for link in links) > plan.ring_bytes

    def wait_for_inputs(index: int) -> None:
        if links[index].norm is not None:
            plgpu.barrier_wait(norm_ready.at[index])
        if index:
            stores = plan.phases[index - 1].bands * form.stores_of_band(x.shape[0])
            pl.when(warpgroup == 0)(lambda: grid_counters.wait(counters, index - 1, stores))
            if plan.multipliers > 1:
                plgpu.barrier_arrive(inputs_ready)
                plgpu.barrier_wait(inputs_ready)

    def on_request(index: int) -> None:
        if index == 0:
            plgpu.barrier_arrive(tokens_requested)

    def on_receipt(index: int) -> None:
        if prefetch_waits and index == len(links) - 1:
            plgpu.barrier_arrive(last_token_taken)

    def announce(index: int) -> None:
        is_last = index == len(links) - 1
        plgpu.wait_smem_to_gmem(0, wait_read_only=is_last)
        if not is_last:
            grid_counters.signal(counters, index)

    letters = [None, *_letters(counters, links[:-1]), None] if plan.is_single else [None] * (len(links) + 1)
    multipliers = []
    for index, (link, phase) in enumerate(zip(links, plan.phases, strict=True)):
        work = Work(
            link,
            plan,
            phase,
            block,
            x=results[index - 1] if index else x,
            residual=stream if link.residual else None,
            out=results[index],
            inbox=letters[index],
            outbox=letters[index + 1],
            norm_weights=norm_weights[index],
            wait_for_inputs=functools.partial(wait_for_inputs, index),
            on_request=functools.partial(on_request, index),
            on_receipt=functools.partial(on_receipt, index),
            announce=functools.partial(announce, index),
        )
        multipliers.append(form.Multiplier(work, index, buffers))
        if link.residual:
            stream = results[index]

    def fetch() -> None:
        if plan.multipliers == 4:
            plgpu.set_max_registers(_FETCHER_REGISTERS, action="decrease")
        _fetch_norms(multipliers, norm_ready)

        @pl.loop(block * _ZEROS, zeros.shape[0], step=plan.blocks * _ZEROS)
        def _(first: Array) -> None:
            zeros[pl.ds(first, _ZEROS)] = jnp.zeros(_ZEROS, zeros.dtype)

        plgpu.barrier_wait(tokens_requested)  # an SM's copies are served in order

        @plgpu.warp_map
        def _(warp: Array) -> None:
            ring = Ring(stage_ready, stage_used, plan.stages, warp)
            pl.when(warp < plan.multipliers)(functools.partial(_fetch_weights, multipliers, ring, plan))

        if prefetch_waits:
            plgpu.barrier_wait(last_token_taken)
        if upcoming:
            l2.prefetch(upcoming, _PREFETCHED_BYTES)

    def multiply() -> None:
        if plan.multipliers == 4:
            plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
        ring = Ring(stage_ready, stage_used, plan.stages, warpgroup)
        count = jnp.int32(0)
        for multiplier in multipliers:
            count = _over_rounds(multiplier.work, ring, count, multiplier.run)

    lax.cond(warpgroup == plan.multipliers, fetch, multiply)


def _letters(words: Ref, links: Sequence[Link]) -> list[Ref]:
    """The place of each link's result in the mailbox. A word holds two outputs."""
    ends = itertools.accumulate((link.outputs // 2 for link in links), initial=0)
    return [words.at[start:stop] for start, stop in itertools.pairwise(ends)]


def _over_rounds(work: Work, ring: Ring, count: Array, run: Any) -> Array:
    """Call `run` for each of a multiplier's shares of a link, and count the stages that they take."""

    def one_round(turn: Array, count: Array) -> Array:
        share = work.share(turn, ring.multiplier)
        run(share, ring, count, turn == 0)
        return count + (share.last - share.first) * work.link.halves

    return lax.fori_loop(0, work.plan.rounds(work.phase), one_round, count)


def _fetch_norms(multipliers: list[Any], ready: Ref) -> None:
    for index, multiplier in enumerate(multipliers):
        work = multiplier.work
        if work.norm_weights is not None:
            plgpu.copy_gmem_to_smem(work.link.norm.weight, work.norm_weights, ready.at[index])


def _fetch_weights(multipliers: list[Any], ring: Ring, plan: Plan) -> None:
    def fetch_share(multiplier: Any, share: plans.Share, ring: Ring, before: Array, is_first: Array) -> None:
        halves = multiplier.work.link.halves

        @pl.loop(share.first, share.last)
        def _(step: Array) -> None:
            for half in range(halves):
                count = before + (step - share.first) * halves + half
                pl.when(count >= ring.stages)(functools.partial(ring.wait_until_used, count))
                if plan.in_flight:
                    pl.when(count >= plan.in_flight)(functools.partial(ring.wait_until_ready, count - plan.in_flight))
                multiplier.fetch_stage(share, step, half, ring, count)

    count = jnp.int32(0)
    for multiplier in multipliers:
        count = _over_rounds(multiplier.work, ring, count, functools.partial(fetch_share, multiplier))
    if not plan.is_single:
        pl.loop(jnp.maximum(count - ring.stages, 0), count)(ring.wait_until_used)
