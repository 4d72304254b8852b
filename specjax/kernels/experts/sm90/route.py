"""The norm, the router's matmul, the choice of experts and their weights, as one kernel.

One SM would take longer to read the router's matrix than a launch takes. So a cluster takes eight tokens, and each of
its blocks a segment of their inputs. Then each block takes a token, adds up its logits and routes it.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.device import device_profile
from specjax.kernels.experts.choice import router_blocks
from specjax.kernels.experts.parts import RoutingRule
from specjax.kernels.experts.sm90.common import COMPILER_PARAMS, cluster, indices, load, meet, meetings, peers, spread
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.sm90.formula import add_squares, no_squares, norm_factor
from specjax.kernels.norm import Norm
from specjax.kernels.sm90 import EIGHT_ROWS, ROWS, SWIZZLED, Ref, in_eights, store_anyhow

_TOKENS = 8
_LANES = 32
_SPARE_BYTES = 4 * 1024  # of shared memory, for barriers and alignment
_SIGN = np.uint32(1 << 31)


@lowered_once("rule")
def route(
    x: Float[Array, "T K"],
    norm: Norm,
    weight: Float[Array, "E K"],
    bias: Float[Array, " E"] | None,
    correction: Float[Array, " E"] | None,
    live: Int[Array, " T"] | None,
    *,
    rule: RoutingRule,
) -> tuple[Float[Array, "T K"], Int[Array, "T k"], Float[Array, "T k"]]:
    """The normed tokens, their experts (-1 where `live` is 0 and not 1) and the weights of those."""
    tokens, inputs = x.shape
    experts = len(weight)
    blocks = router_blocks(inputs)
    segment = inputs // blocks
    pieces = pl.cdiv(experts, ROWS)
    room = device_profile().shared_bytes - _SPARE_BYTES - _TOKENS * (2 * (inputs + segment) + 4 * pieces * ROWS)
    stages = max(min(pieces, room // (2 * ROWS * segment)), 1)
    operand = functools.partial(plgpu.SMEM, dtype=x.dtype, transforms=SWIZZLED)
    x = in_eights(x)
    bias, correction = jax.tree.map(lambda vector: jnp.pad(vector, (0, -experts % _LANES)), (bias, correction))
    normed, chosen, weights = plgpu.kernel(
        functools.partial(_kernel, rule=rule, experts=experts),
        out_type=(
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            jax.ShapeDtypeStruct((tokens, rule.top_k), jnp.int32),
            jax.ShapeDtypeStruct((tokens, rule.top_k), jnp.float32),
        ),
        scratch_types={
            "fetched": operand((_TOKENS, inputs)),
            "staged": operand((_TOKENS, segment)),
            "matrix": operand((stages, ROWS, segment)),
            "product": plgpu.SMEM((_TOKENS, pieces * ROWS), jnp.float32),
            "tokens_ready": plgpu.Barrier(),
            "stage_ready": plgpu.Barrier(num_barriers=stages),
            "barriers": meetings(blocks),
        },
        grid=(pl.cdiv(tokens, _TOKENS),),
        grid_names=("tokens",),
        kernel_name=f"route_{experts}x{inputs}",
        compiler_params=COMPILER_PARAMS,
        **cluster(blocks),
    )(x, norm, in_eights(weight), bias, correction, live)
    return normed[:tokens], chosen, weights


def _kernel(
    x: Ref,
    norm: Any,  # a `Norm` whose weight is a reference
    weight: Ref,
    bias: Ref | None,
    correction: Ref | None,
    live: Ref | None,
    normed: Ref,
    chosen: Ref,
    weights: Ref,
    *,
    fetched: Ref,
    staged: Ref,
    matrix: Ref,
    product: Ref,
    tokens_ready: Ref,
    stage_ready: Ref,
    barriers: Ref | None,
    rule: RoutingRule,
    experts: int,
) -> None:
    inputs = x.shape[1]
    stages, _, segment = matrix.shape
    blocks = inputs // segment
    pieces = product.shape[1] // ROWS
    first = lax.axis_index("tokens") * _TOKENS
    peer = lax.axis_index("peer") if blocks > 1 else 0
    rows, columns = pl.ds(first, _TOKENS), pl.ds(peer * segment, segment)

    def fetch(piece: int) -> None:
        start = (first * 0 + piece) * ROWS  # a slice may pass the end only if its start is not static
        stage = piece % stages
        plgpu.copy_gmem_to_smem(weight.at[pl.ds(start, ROWS), columns], matrix.at[stage], stage_ready.at[stage])

    def multiply(piece: int, total: Ref) -> None:
        plgpu.barrier_wait(stage_ready.at[piece % stages])
        plgpu.wgmma(total, matrix.at[piece % stages], staged.transpose((1, 0)))
        y = plgpu.layout_cast(total[...], plgpu.Layout.WGMMA_TRANSPOSED)
        store_anyhow(product.at[:, pl.ds(piece * ROWS, ROWS)].transpose((1, 0)), y)

    plgpu.copy_gmem_to_smem(x.at[rows], fetched, tokens_ready)
    for piece in range(stages):
        fetch(piece)
    scale = spread(load(norm.weight.at[columns], EIGHT_ROWS.reduce(0)), staged.shape, 1, EIGHT_ROWS)
    shifts, corrections = (None if vector is None else load(vector) for vector in (bias, correction))
    if live is not None:  # a bit for each token, read now so that the trip to memory is not waited for
        flags = sum(live[jnp.minimum(first + row, len(live) - 1)] << row for row in range(min(len(live), _TOKENS)))

    plgpu.barrier_wait(tokens_ready)
    squares = add_squares(no_squares(_TOKENS), load(fetched, EIGHT_ROWS)).sum(axis=1)
    factors = spread(norm_factor(squares, inputs, norm.eps), staged.shape, 0, EIGHT_ROWS)
    own = load(fetched.at[:, columns], EIGHT_ROWS).astype(jnp.float32)
    staged[...] = norm.scaled(own * factors, scale.astype(jnp.float32)).astype(x.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, normed.at[rows, columns])

    for piece in range(pieces):
        pl.run_scoped(functools.partial(multiply, piece), plgpu.ACC((ROWS, _TOKENS), jnp.float32))
        if piece + stages < pieces:
            plgpu.commit_smem()
            fetch(piece + stages)
    meet(barriers, 0)

    def route_row(row: Array) -> None:
        token = first + row
        is_live = True if live is None else flags >> row & 1 != 0
        parts = [load(each.at[row, : experts + -experts % _LANES]) for each in peers(product, blocks)]
        logits = functools.reduce(jnp.add, parts)
        if shifts is not None:
            logits += shifts.astype(jnp.float32)
        for place, (expert, share) in enumerate(_best(logits, corrections, rule, experts)):
            chosen[token, place] = jnp.where(is_live, expert, -1)
            weights[token, place] = share

    pl.loop(peer, jnp.minimum(len(chosen) - first, _TOKENS), step=blocks)(route_row)
    meet(barriers, 1)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _best(
    logits: Float[Array, " padded"], corrections: Float[Array, " padded"] | None, rule: RoutingRule, experts: int
) -> list[tuple[Int[Array, ""], Float[Array, ""]]]:
    """Each chosen expert with its weight, the best first."""
    ids = indices(len(logits))
    logits = jnp.where(ids < experts, logits * rule.logit_scale, -jnp.inf)
    if rule.scores == "softmax":
        ranked, scores = logits, jnp.exp(logits - logits.max())
    else:
        ranked = scores = jax.nn.sigmoid(logits)
    if corrections is not None:
        ranked += corrections

    # A warp finds the largest integer in one instruction. So a key has the id in place of a score's last bits.
    # Keys are unsigned because Mosaic's choice between a constant and a vector comes out so, whatever their type.
    last = np.uint32((1 << (experts - 1).bit_length()) - 1)
    bits = lax.bitcast_convert_type(ranked, jnp.uint32)
    ordered = jnp.where(bits < _SIGN, bits | _SIGN, ~bits)
    keys = jnp.where(ids < experts, ordered & ~last | last - ids.astype(jnp.uint32), 0)
    found = []
    for _ in range(rule.top_k):
        key = keys.max()
        is_best = keys == key
        found.append(((last - (key & last)).astype(jnp.int32), jnp.where(is_best, scores, 0).sum()))
        keys = jnp.where(is_best, 0, keys)

    factor: Array | float = rule.weight_scale
    if rule.normalize:
        total = functools.reduce(jnp.add, [score for _, score in found])
        factor /= jnp.where(total == 0, 1, total)
    elif rule.scores == "softmax":
        factor /= scores.sum()
    return [(expert, score * factor) for expert, score in found]
