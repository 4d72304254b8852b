"""The weighted sum of a token's results, and a kernel that does a lone token's second matmul along with it.

A cluster takes a band of outputs, and each of its blocks one of the token's experts. The first adds them up.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.experts.parts import Projection
from specjax.kernels.experts.sm90 import plan as planning
from specjax.kernels.experts.sm90.bands import Bands, stage_barriers
from specjax.kernels.experts.sm90.common import COMPILER_PARAMS, cluster, load, meet, meetings, peers
from specjax.kernels.experts.sm90.plan import Buffers
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.sm90 import ROWS, Ref, store_anyhow

MOST_CHOICES = 8  # the blocks of a cluster

_THIRTEEN_BITS = -(1 << 11)


def weighted_sum(
    results: Sequence[Float[Array, "... N"]],
    weights: Sequence[Float[Array, "..."]],
    residual: Float[Array, "... N"] | None,
) -> Float[Array, "... N"]:
    """Of 16-bit results. Each product is exact, so it does not matter whether a compiler joins it with the sum."""
    terms = []
    for result, weight in zip(results, weights, strict=True):
        short = lax.bitcast_convert_type(lax.bitcast_convert_type(weight, jnp.int32) & _THIRTEEN_BITS, jnp.float32)
        terms.append(result.astype(jnp.float32) * short)
    if residual is not None:
        terms.append(residual.astype(jnp.float32))
    return functools.reduce(jnp.add, terms).astype(results[0].dtype)


@lowered_once()
def matmul_and_sum(
    x: Float[Array, "k 1 K"],
    projection: Projection,
    experts: Int[Array, " k"],
    weights: Float[Array, " k"],
    residual: Float[Array, " N"] | None,
) -> Float[Array, " N"]:
    plan = planning.choose(len(experts), 1, projection, "single", x.dtype)
    buffers = planning.buffers(plan, 1, projection.weight, x.dtype)
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((projection.outputs,), x.dtype),
        scratch_types={"buffers": buffers, "ready": stage_barriers(plan, buffers), "barriers": meetings(len(experts))},
        grid=(projection.outputs // ROWS,),
        grid_names=("band",),
        kernel_name=f"grouped_matmul_and_sum_{projection.outputs}x{x.shape[2]}",
        compiler_params=COMPILER_PARAMS,
        **cluster(len(experts)),
    )(x, projection, experts, weights, residual)


def _kernel(
    x: Ref,
    projection: Any,  # a `Projection` of references
    experts: Ref,
    weights: Ref,
    residual: Ref | None,
    out: Ref,
    *,
    buffers: Buffers,
    ready: Ref,
    barriers: Ref | None,
) -> None:
    top_k = len(experts)
    choice = lax.axis_index("peer") if top_k > 1 else 0
    output = lax.axis_index("band") * ROWS
    columns = pl.ds(output, ROWS)

    def is_real(expert: Array) -> Array:
        return (expert >= 0) & (expert < projection.experts)

    own = experts[choice]
    every = [experts[index] for index in range(top_k)]
    shares = [weights[index] for index in range(top_k)]
    added = None if residual is None else load(residual.at[columns])
    bands = Bands(x, projection.weight, projection.bias, buffers, ready)
    band = choice, [own * projection.outputs + output]
    bands.run(jnp.where(is_real(own), 1, 0), lambda _: band, lambda _, sums: bands.stash(sums, 0))
    meet(barriers, 0)

    @pl.when(choice == 0)
    def _() -> None:
        sums = [load(product.at[0, :ROWS]) for product in peers(buffers.product, top_k)]
        results = [jnp.where(is_real(expert), y, 0).astype(out.dtype) for expert, y in zip(every, sums, strict=True)]
        store_anyhow(out.at[columns], weighted_sum(results, shares, added))

    meet(barriers, 1)
