"""What the experts' kernels share."""

from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.kernels import sm90
from specjax.kernels.sm90 import Ref

# The default lowering cannot read a slice of another block's shared memory. The warps of a warpgroup wait for each
# other only in `commit_smem`, which must therefore stand between a write and a read, and between a read and a write.
COMPILER_PARAMS = sm90.COMPILER_PARAMS.replace(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
)

# A row for each warp, and a column for each lane.
FOUR_ROWS = plgpu.Layout.TILED(plgpu.Tiling(((4, 32), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
# Every warp has the whole vector, so reducing it takes no shared memory.
VECTOR = FOUR_ROWS.reduce(0)


def load(ref: Ref, layout: Any = VECTOR) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def indices(count: int) -> Int[Array, " count"]:
    return plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=VECTOR)


def spread(vector: Array, shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)


def peers(buffer: Ref, blocks: int) -> list[Ref]:
    """The buffer in each block of a cluster whose axis is called "peer"."""
    return [plgpu.cluster_ref(buffer, {"peer": peer}) for peer in range(blocks)] if blocks > 1 else [buffer]


def cluster(blocks: int) -> dict[str, Any]:
    """Keywords for `plgpu.kernel`."""
    return {"cluster": (blocks,), "cluster_names": ("peer",)} if blocks > 1 else {}


def meetings(blocks: int) -> Any:
    """Two barriers: the peers' buffers are written, and they have been read. A block's shared memory ends with it."""
    return plgpu.ClusterBarrier(collective_axes=("peer",), num_barriers=2) if blocks > 1 else None


def meet(barriers: Ref | None, index: int) -> None:
    plgpu.commit_smem()
    if barriers is not None:
        plgpu.barrier_arrive(barriers.at[index])
        plgpu.barrier_wait(barriers.at[index])
