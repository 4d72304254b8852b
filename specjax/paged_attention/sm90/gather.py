"""Fills pages in shared memory with keys and values from anywhere in a pool.

Pallas copies only whole groups of 8 rows into an operand's layout. So here each thread copies its own 16 bytes.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu

from specjax.kernels.sm90 import READ_ONLY, SWIZZLED, Ref

_THREADS = 128
_CHUNK = 16  # bytes of one copy, and of the pieces that the swizzle moves
_GROUP = 1024  # bytes of 8 rows by 64 columns


def start_gather(source: Ref, indices: Ref, keys: Ref, values: Ref) -> None:
    """Slot r becomes the vector that lies `indices[r]` vectors after the first of its kind, or zeros for -1.

    `source` is one key head of a layer, `[pages, 2, page_size, D]`. The targets are `[few pages, page_size, D]`.
    """
    pages, page_size, dim = keys.shape
    rows = pages * page_size
    chunks = 2 * dim // _CHUNK
    at_once = _THREADS // chunks
    passes = range(rows // at_once)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, READ_ONLY, plgpu.RefType(SWIZZLED), plgpu.RefType(SWIZZLED)))
    def start(_: Any, source: Any, indices: Any, keys: Any, values: Any) -> None:
        to_values = 2 * source.type.get_strides_and_offset()[0][1]
        lines = [
            f".reg .b32 row, chunk, place, to, size, index<{len(passes)}>; .reg .b64 from; .reg .pred seen;",
            f"mov.u32 chunk, %tid.x; shr.u32 row, chunk, {chunks.bit_length() - 1};",
            f"and.b32 chunk, chunk, {chunks - 1};",
            "mad.wide.u32 from, row, 4, $1;",
            *(f"ld.global.s32 index{nth}, [from + {4 * at_once * nth}];" for nth in passes),
        ]
        for nth in passes:
            lines += [
                f"setp.ge.s32 seen, index{nth}, 0; selp.u32 size, {_CHUNK}, 0, seen;",
                f"max.s32 index{nth}, index{nth}, 0;",
                f"mad.wide.u32 from, index{nth}, {2 * dim}, $0; mad.wide.u32 from, chunk, {_CHUNK}, from;",
                _place(dim),
                f"add.u32 to, place, $2; cp.async.cg.shared.global [to], [from], {_CHUNK}, size;",
                f"add.u32 to, place, $3; cp.async.cg.shared.global [to], [from + {to_values}], {_CHUNK}, size;",
                f"add.u32 row, row, {at_once};",
            ]
        pointers = map(mgpu.utils.memref_ptr, (source, indices, keys, values))
        mgpu.utils.inline_ptx("{" + "\n".join(lines) + "}", *pointers)

    start(source, indices, keys, values)


def finish_gather() -> None:
    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        mgpu.utils.inline_ptx("cp.async.wait_all;")

    wait()
    plgpu.commit_smem()


def _place(dim: int) -> str:
    """The offset of a row's chunk. Within a group, its number is flipped by the bits of the row's."""
    return f"""{{
        .reg .b32 part;
        shr.u32 part, row, 3; mul.lo.u32 place, part, {dim // 64 * _GROUP};
        shr.u32 part, chunk, 3; mad.lo.u32 place, part, {_GROUP}, place;
        and.b32 part, row, 7; mad.lo.u32 place, part, {_GROUP // 8}, place;
        xor.b32 part, row, chunk; and.b32 part, part, 7; mad.lo.u32 place, part, {_CHUNK}, place;
    }}"""
