"""Merges the lanes that several blocks took. XLA takes two or three kernels for this."""

import functools

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.sm80 import registers
from specjax.kernels.sm90 import COMPILER_PARAMS, EIGHT_ROWS, Ref, across
from specjax.paged_attention.sm90.fold import FLOOR, Fold, Part


def fold_lanes(parts: Ref, log_totals: Ref, sink_logits: Ref | None, head: Array, first_row: Array) -> Fold:
    """Eight rows of every lane's part, in order. All are loaded before any is added."""
    lanes, _, _, dim = parts.shape
    eight = pl.ds(first_row, 8)
    loaded = [load_part(parts.at[lane, head, eight], log_totals.at[lane, head, eight]) for lane in range(lanes)]
    fold = Fold(
        plgpu.layout_cast(jnp.zeros((8, dim), jnp.float32), EIGHT_ROWS),
        plgpu.layout_cast(jnp.zeros(8, jnp.float32), EIGHT_ROWS.reduce(1)),
        plgpu.layout_cast(jnp.full(8, FLOOR, jnp.float32), EIGHT_ROWS.reduce(1)),
    )
    spread = functools.partial(across, columns=dim)
    if sink_logits is not None:
        own = sink_logits.at[lax.rem(head, sink_logits.shape[0])]
        fold = fold.with_sinks(own, first_row, EIGHT_ROWS.reduce(1), spread)
    for part in loaded:
        fold = fold.add(part, spread)
    return fold


def load_part(result: Ref, log_total: Ref) -> Part:
    load = functools.partial(plgpu.load, optimized=False)
    return load(result, layout=EIGHT_ROWS), load(log_total, layout=EIGHT_ROWS.reduce(1))


def merge(
    parts: Float[Array, "lanes B*Hkv R D"],
    log_totals: Float[Array, "lanes B*Hkv _"],
    sink_logits: Float[Array, "Hkv group"] | None,
    shape: tuple[int, ...],
) -> Float[Array, "B Q H D"]:
    """Fold the parts, and put the rows back into `shape`."""
    _, folded_heads, rows, dim = parts.shape
    batch, count, heads, _ = shape
    kv_heads = folded_heads // batch
    group = heads // kv_heads

    def kernel(parts: Ref, log_totals: Ref, sink_logits: Ref | None, out: Ref) -> None:
        head = lax.axis_index("head")
        first = lax.axis_index("rows") * 8
        fold = fold_lanes(parts, log_totals, sink_logits, head, first)
        own = first + plgpu.broadcasted_iota(jnp.int32, (8,), 0, layout=EIGHT_ROWS.reduce(1))
        token = lax.div(head, kv_heads) * count + lax.div(own, group)
        places = token * heads + lax.rem(head, kv_heads) * group + lax.rem(own, group)
        merged = fold.part(functools.partial(across, columns=dim), out.dtype)[0]
        registers.put_rows(out, jnp.where(own < count * group, places, -1), merged, EIGHT_ROWS)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch * count * heads, dim), parts.dtype),
        grid=(folded_heads, rows // 8),
        grid_names=("head", "rows"),
        kernel_name="merge_lanes",
        compiler_params=COMPILER_PARAMS,
    )(parts, log_totals, sink_logits).reshape(shape)
