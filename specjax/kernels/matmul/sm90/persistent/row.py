"""One token as the left operand of a matrix instruction, without the 8 rows that an operand's tiles would take.

The token is cut into rows of 64 inputs, and the operand for each 64 starts one row later. So the token is always in the
first of a tile's rows, and the others hold whatever follows. All tiles are that one. Shared memory is swizzled by
address, wherever an operand starts.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import memref, nvvm
from jaxtyping import Array, Float

from specjax.kernels.sm90 import ROWS, SWIZZLED, Ref

_MATRIX = plgpu.Layout.WGMMA
_THREADS = 128
_WIDTH = 64
_PIECE = 16  # bytes that the swizzle moves together


def swizzle(token: Ref) -> None:
    """In place. A row's pieces are all with one warp. The token starts at a multiple of 1,024 bytes."""
    pieces = 2 * token.shape[0] // _PIECE
    turns = range(-(-pieces // _THREADS))

    def move(turn: int, instruction: str) -> str:
        words = "{" + ", ".join(f"word{4 * turn + index}" for index in range(4)) + "}"
        copy = instruction.format(words=words, offset=turn * _THREADS * _PIECE)
        return f"setp.lt.u32 inside, thread, {pieces - turn * _THREADS}; @inside {copy};"

    lines = [
        f".reg .b32 thread, from, to, word<{4 * len(turns)}>; .reg .pred inside;",
        f"mov.u32 thread, %tid.x; and.b32 thread, thread, {_THREADS - 1}; mad.lo.u32 from, thread, {_PIECE}, $0;",
        f"shr.u32 to, thread, 3; and.b32 to, to, 7; xor.b32 to, to, thread; mad.lo.u32 to, to, {_PIECE}, $0;",
        *(move(turn, "ld.shared.v4.b32 {words}, [from + {offset}]") for turn in turns),
        "bar.warp.sync 0xffffffff;",
        *(move(turn, "st.shared.v4.b32 [to + {offset}], {words}") for turn in turns),
    ]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def run(_: Any, token: Any) -> None:
        mgpu.utils.inline_ptx("{" + "\n".join(lines) + "}", mgpu.utils.memref_ptr(token))

    run(token)
    plgpu.commit_smem()


def add_product(sums: Float[Array, "64 band"], part: Ref, weights: Ref) -> Float[Array, "64 band"]:
    """Start to add `part @ weights.T`, for a part of a swizzled token. Only `finished` or this may take the result."""
    tiles = (ROWS // 8, part.shape[0] // _WIDTH, 8, _WIDTH)
    strides = (0, _WIDTH, _WIDTH, 1)

    @plgpu.inline_mgpu(arg_types=(_MATRIX, plgpu.RefType(), plgpu.RefType(SWIZZLED)), return_type=_type_of(sums))
    def run(_: Any, sums: mgpu.FragmentedArray, part: Any, weights: Any) -> mgpu.FragmentedArray:
        dynamic = ir.ShapedType.get_dynamic_stride_or_offset()
        layout = ir.StridedLayoutAttr.get(dynamic, strides)
        kind = ir.MemRefType.get(tiles, part.type.element_type, layout, part.type.memory_space)
        base, offset, *_ = memref.extract_strided_metadata(part)
        operand = memref.reinterpret_cast(kind, base, [offset], [], [], [dynamic], tiles, strides)
        right = mgpu.memref_transpose(weights, (1, 0, 3, 2))
        total = mgpu.wgmma(mgpu.WGMMAAccumulator.from_registers(sums), operand, right)
        nvvm.wgmma_commit_group_sync_aligned()
        return total.value

    return run(sums, part, weights)


def finished(sums: Float[Array, "64 band"]) -> Float[Array, "64 band"]:
    @plgpu.inline_mgpu(arg_types=(_MATRIX,), return_type=_type_of(sums))
    def run(_: Any, sums: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        nvvm.wgmma_wait_group_sync_aligned(0)
        return mgpu.optimization_barrier(sums)

    return run(sums)


def _type_of(sums: Array) -> Any:
    return plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, _MATRIX)
