"""What the Mosaic GPU kernels share."""

import math
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

type Ref = Any  # Pallas has no public type for a sliced or swizzled reference

# For `inline_mgpu`. JAX 0.12 refuses a kernel that might write to an input, and 0.11 cannot be told otherwise.
_NOT_WRITTEN: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
READ_ONLY = plgpu.RefType(**_NOT_WRITTEN)

ROWS = 64  # of the left operand of a warpgroup's matrix instruction

BY_ROW = plgpu.Layout.WGMMA.reduce(1)
# Spreads as few as 8 rows over a warpgroup, where the matrix layout needs 64.
EIGHT_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)

# No reduction crosses warps, and the space set aside for that would keep two blocks from sharing an SM.
COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
# For a kernel that names its layouts itself. A sum over a whole vector asks for room, even within one warp.
LANE_PARAMS = COMPILER_PARAMS.replace(lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=128)


def swizzled(width: int, itemsize: int = 2) -> tuple[Any, ...]:
    """The transforms for a buffer with rows this wide, so that its rows fall in different banks."""
    row_bytes = math.gcd(width * itemsize, 128)
    return plgpu.TilingTransform((8, row_bytes // itemsize)), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


SWIZZLED = swizzled(64)  # of any 16-bit operand


def overlaid(*groups: Any) -> Any:
    """Groups of buffers in shared memory that all start at one address."""
    return plgpu.RefUnion(*groups)


def step_depth(inputs: int, most: int) -> int:
    """How many of a matmul's inputs one step takes. `most` is a power of two, and `inputs` a multiple of 64."""
    depth = math.gcd(inputs, most)
    return 192 if depth == 64 and most > 192 and inputs % 192 == 0 else depth


def in_eights(x: Shaped[Array, "... rows D"]) -> Shaped[Array, "... _ D"]:
    """A swizzled copy moves whole groups of 8 rows, or one short group. It fills, or drops, what lies past the end."""
    rows = x.shape[-2]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -rows % 8 if rows > 8 else 0), (0, 0)])


def across(x: Shaped[Array, " rows"], columns: int) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(x, (len(x), columns), [0])


def store_anyhow(ref: Ref, value: Array) -> None:
    """Allows bank conflicts and parts of cache lines, as every store to a plain buffer does before JAX 0.12."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)
