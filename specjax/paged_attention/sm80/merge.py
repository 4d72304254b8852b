"""Merges the lanes that several blocks took, and a tree's near pages. A block takes eight rows."""

import functools

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.sm80 import registers
from specjax.kernels.sm80.launch import COMPILER_PARAMS
from specjax.kernels.sm90 import EIGHT_ROWS, Ref, across
from specjax.paged_attention.sm90.merge import fold_lanes, load_part


def merge(
    parts: Float[Array, "lanes B*Hkv R D"],
    log_totals: Float[Array, "lanes B*Hkv _"],
    near: tuple[Float[Array, "B*Hkv _ D"], Float[Array, "B*Hkv _"]] | None,
    sink_logits: Float[Array, "Hkv group"] | None,
    shape: tuple[int, ...],
) -> Float[Array, "B Q H D"]:
    """Fold the parts, and put the rows back into `shape`. R is in eights."""
    _, folded_heads, rows, dim = parts.shape
    batch, count, heads, _ = shape
    kv_heads = folded_heads // batch
    group = heads // kv_heads
    spread = functools.partial(across, columns=dim)

    def kernel(parts: Ref, log_totals: Ref, near: tuple[Ref, Ref] | None, sink_logits: Ref | None, out: Ref) -> None:
        head = lax.axis_index("head")
        first = lax.axis_index("rows") * 8
        fold = fold_lanes(parts, log_totals, sink_logits, head, first)
        if near is not None:
            fold = fold.add(load_part(*(each.at[head, pl.ds(first, 8)] for each in near)), spread)
        row = first + plgpu.broadcasted_iota(jnp.int32, (8,), 0, layout=EIGHT_ROWS.reduce(1))
        query = lax.div(row, group)
        place = query * heads + lax.rem(head, kv_heads) * group + lax.rem(row, group)
        merged, _ = fold.part(spread, out.dtype)
        registers.put_rows(out.at[lax.div(head, kv_heads)], jnp.where(query < count, place, -1), merged, EIGHT_ROWS)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, count * heads, dim), parts.dtype),
        grid=(folded_heads, rows // 8),
        grid_names=("head", "rows"),
        kernel_name="merge_lanes_sm80",
        compiler_params=COMPILER_PARAMS,
    )(parts, log_totals, near, sink_logits).reshape(shape)
