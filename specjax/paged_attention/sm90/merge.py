"""Merges the softmaxes of a split context. XLA takes two or three kernels for this."""

import functools

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.sm90 import COMPILER_PARAMS, EIGHT_ROWS, Ref, across


def merge(
    parts: Float[Array, "splits B*Hkv R D"], log_totals: Float[Array, "splits B*Hkv _"], shape: tuple[int, ...]
) -> Float[Array, "B Q H D"]:
    """The mean of `parts`, weighted by two to the power `log_totals`, with its rows unfolded into `shape`."""
    splits, folded_heads, rows, dim = parts.shape
    batch, count, heads, _ = shape
    kv_heads = folded_heads // batch
    group = heads // kv_heads

    def kernel(parts: Ref, log_totals: Ref, out: Ref, merged: Ref) -> None:
        head, first = lax.axis_index("head"), lax.axis_index("rows") * 8
        load, eight = functools.partial(plgpu.load, optimized=False), pl.ds(first, 8)
        logs = [load(log_totals.at[split, head, eight], layout=EIGHT_ROWS.reduce(1)) for split in range(splits)]
        values = [load(parts.at[split, head, eight], layout=EIGHT_ROWS) for split in range(splits)]
        top = functools.reduce(jnp.maximum, logs)
        shares = [jnp.exp2(log - top) for log in logs]
        weighted = sum(value * across(share, dim) for value, share in zip(values, shares, strict=True))
        merged[...] = (weighted * across(1 / functools.reduce(jnp.add, shares), dim)).astype(merged.dtype)
        plgpu.commit_smem()

        @pl.loop(0, jnp.minimum(8, count * group - first))
        def _(row: Array) -> None:
            query, member = lax.div(first + row, group), lax.rem(first + row, group)
            query_head = pl.ds(lax.rem(head, kv_heads) * group + member, 1)
            plgpu.copy_smem_to_gmem(merged.at[pl.ds(row, 1)], out.at[lax.div(head, kv_heads), query, query_head])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(shape, parts.dtype),
        scratch_types=[plgpu.SMEM((8, dim), parts.dtype)],
        grid=(folded_heads, rows // 8),
        grid_names=("head", "rows"),
        kernel_name="merge_splits",
        compiler_params=COMPILER_PARAMS,
    )(parts, log_totals)
