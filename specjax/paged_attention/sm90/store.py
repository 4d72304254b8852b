"""Norms and rotates a layer's heads, and writes its keys and values to 16-bit pages. XLA takes many kernels for this.

A block takes one token, and one key head with its group of queries. There is so little to do that a launch and one trip
to memory are all of the cost, so everything is loaded at once and nothing passes through shared memory.
"""

import functools
import math
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.matmul.sm90.formula import norm_factor
from specjax.kernels.sm90 import COMPILER_PARAMS, Ref, store_anyhow
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.pages import PAGE_SIZE

type Pages = Float[Array, "layers pages 2 kv_heads page_size D"]

_WARPS, _LANES = 4, 32
# Nothing is read back. A sum over a whole head asks for room, though it stays within each warp.
_COMPILER_PARAMS = COMPILER_PARAMS.replace(unsafe_no_auto_barriers=True, reduction_scratch_bytes=128)


@lowered_once()
def store(
    heads: Heads, pages: Pages, layer: Int[Array, ""], addresses: Int[Array, "B Q"]
) -> tuple[Float[Array, "B Q H D"], Pages]:
    """The rotated queries, and the pages with the keys and values in them."""
    batch, count, fused, dim = heads.fused.shape
    kv_heads = heads.kv_heads
    half = heads.cos.shape[-1]
    angles = [heads.cos, heads.sin] if half else []
    data = jax.new_ref(pages)
    # The queries leave in the order that attention wants, so XLA cancels the swap below against the one there.
    queries = plgpu.kernel(
        lambda *operands: _kernel(data, *operands),
        out_type=jax.ShapeDtypeStruct((batch, kv_heads, count, fused // kv_heads - 2, dim), heads.fused.dtype),
        grid=(batch * count * kv_heads,),
        grid_names=("block",),
        kernel_name="rotate_and_store",
        compiler_params=_COMPILER_PARAMS,
    )(heads.fused, heads.norms, angles, layer[None], addresses)
    return queries.swapaxes(1, 2).reshape(batch, count, -1, dim), jax.freeze(data)


def _kernel(data: Ref, fused: Ref, norms: Any, angles: list[Ref], layer: Ref, addresses: Ref, queries: Ref) -> None:
    _, kv_heads, count, group, dim = queries.shape
    token, kv_head = _divmod(lax.axis_index("block"), kv_heads)
    row, query = _divmod(token, count)

    # A head is cut into pieces, of which each rotates with one other piece, or not at all.
    half = angles[0].shape[-1] if angles else 0
    width = math.gcd(half, dim, 2 * _LANES)
    pieces = [pl.ds(start, width) for start in range(0, dim, width)]
    pairs = half // width
    # A thread takes two entries. A piece is too short for a warpgroup, so the other threads repeat the work.
    lanes = (-2,) if width == 2 * _LANES else (plgpu.Replicated(2 * _LANES // width), -2)
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((width,), (2,))), warp_dims=(plgpu.Replicated(_WARPS),), lane_dims=lanes, vector_dim=-1
    )
    load = functools.partial(plgpu.load, layout=layout, optimized=False)

    sources = [kv_head * group + member for member in range(group)]
    sources += [kv_heads * (group + kind) + kv_head for kind in range(2)]
    heads = [[load(fused.at[row, query, head, piece]) for piece in pieces] for head in sources]
    own_angles = [ref.at[row if ref.shape[0] > 1 else 0, query if ref.shape[1] > 1 else 0, 0] for ref in angles]
    turns = [[load(ref.at[piece]) for ref in own_angles] for piece in pieces[:pairs]]
    scales = [[load(norm.weight.at[piece]).astype(jnp.float32) for piece in pieces] for norm in norms or ()]
    page, slot = _divmod(addresses[row, query], PAGE_SIZE)
    targets = [queries.at[row, kv_head, query, member] for member in range(group)]
    targets += [data.at[layer[0], page, kind, kv_head, slot] for kind in range(2)]

    for number, head in enumerate(heads[:-1]):
        if norms is not None:
            is_key = number == group
            head[:] = _normed(head, norms[is_key], scales[is_key])
        for index, (cos, sin) in enumerate(turns):
            a, b = head[index].astype(jnp.float32), head[pairs + index].astype(jnp.float32)
            head[index] = a * cos - b * sin
            head[pairs + index] = b * cos + a * sin
    for target, head in zip(targets, heads, strict=True):
        for piece, x in zip(pieces, head, strict=True):
            store_anyhow(target.at[piece], x.astype(target.dtype))


def _normed(head: list[Array], norm: Any, scales: list[Array]) -> list[Array]:
    """Rounded to 16 bits, which keeps the rotation's products exact."""
    wide = [piece.astype(jnp.float32) for piece in head]
    squares = functools.reduce(jnp.add, map(jnp.square, wide)).sum()
    factor = norm_factor(squares, sum(map(len, head)), norm.eps)
    return [norm.scaled(x * factor, scale).astype(head[0].dtype) for x, scale in zip(wide, scales, strict=True)]


def _divmod(x: Int[Array, ""], divisor: int) -> tuple[Int[Array, ""], Int[Array, ""]]:
    return lax.div(x, divisor), lax.rem(x, divisor)
