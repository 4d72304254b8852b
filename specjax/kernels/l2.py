"""Steering a card's caches, which Pallas has no words for. None of this changes a result."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import nvvm

from specjax.kernels.sm90 import READ_ONLY, Ref

_LOAD = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp


def copy_once(source: Ref, target: Ref, barrier: Ref) -> None:
    """`copy_gmem_to_smem` for what is not read again soon, and so should be the first to leave the cache.

    Weights would push out the kernels' own code and tables. It needs the `Lane` lowering.
    """
    plgpu.copy_gmem_to_smem(source, target, barrier)
    if jax.__version_info__ < (0, 12):  # later ones write the copy as PTX, which has no place for a hint
        _mark_last_copy()


def _mark_last_copy() -> None:
    @plgpu.inline_mgpu()
    def mark(_: Any) -> None:
        copy = next(each for each in reversed(ir.InsertionPoint.current.block.operations) if isinstance(each, _LOAD))
        with ir.InsertionPoint(copy):
            ptx = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"
            policy = mgpu.utils.inline_ptx(ptx, result_types=ir.IntegerType.get_signless(64))
            operands: Any = copy.dstMem, copy.tmaDescriptor, list(copy.coordinates), copy.mbar, []
            nvvm.cp_async_bulk_tensor_shared_cluster_global(*operands, l2_cache_hint=policy, predicate=copy.predicate)
        copy.erase()

    mark()


def prefetch(matrices: Sequence[Ref], most_bytes: int) -> None:
    """Start to bring evenly spaced rows into the cache. Every block of the grid calls it, and takes its share.

    The cache is not much faster than memory, so a reader gains most if its hits are spread among its misses.
    """
    total = sum(math.prod(matrix.shape) * matrix.dtype.itemsize for matrix in matrices)
    for matrix in matrices:
        _prefetch_rows(matrix, every=math.ceil(total / most_bytes))


def bring_near(vector: Ref) -> None:
    """Start to bring the first 1,024 of these 32-bit entries into this SM's own cache."""

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,))
    def start(_: Any, memory: Any) -> None:
        ptx = f"""{{
            .reg .b32 index;
            .reg .b64 from;
            mov.u32 index, %tid.x;
            shl.b32 index, index, 3;
            min.u32 index, index, {vector.shape[0] - 1};
            mad.wide.u32 from, index, 4, $0;
            prefetch.global.L1 [from];
        }}"""
        mgpu.utils.inline_ptx(ptx, mgpu.utils.memref_ptr(memory))

    start(vector)


def _prefetch_rows(matrix: Ref, every: int) -> None:
    rows, width = matrix.shape
    itemsize = matrix.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,))
    def start(_: Any, matrix: Any) -> None:
        stride = matrix.type.get_strides_and_offset()[0][0]
        ptx = f"""{{
            .reg .b32 row, size, place;
            .reg .b64 from;
            .reg .pred inside;
            mov.u32 row, %tid.x;
            and.b32 row, row, 127;
            {" ".join(_next_axis(axis) for axis in "xyz")}
            setp.lt.u32 inside, row, {rows // every};
            mad.wide.u32 from, row, {every * stride * itemsize}, $0;
            @inside cp.async.bulk.prefetch.L2.global [from], {width * itemsize};
        }}"""
        mgpu.utils.inline_ptx(ptx, mgpu.utils.memref_ptr(matrix))

    start(matrix)


def _next_axis(axis: str) -> str:
    return f"mov.u32 size, %nctaid.{axis}; mov.u32 place, %ctaid.{axis}; mad.lo.u32 row, row, size, place;"
