"""Fills pages in shared memory with vectors from anywhere in a pool.

Pallas copies only whole groups of 8 rows into an operand's layout. So here each thread copies 16 bytes at a time itself.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu

from specjax.kernels.sm90 import SWIZZLED, Ref

_THREADS = 128
_CHUNK = 16  # bytes of one copy, and of the pieces that the swizzle moves
_GROUP = 1024  # bytes of 8 rows by 64 columns


def start_gather(source: Ref, indices: Ref, target: Ref) -> None:
    """Row r of `target[kind]` becomes vector `indices[r]`, counted from `source[0, kind]`, or zeros for -1.

    `source` is one key head of a layer, `[pages, 2, page_size, D]`, and `target` is `[2, rows, D]`.
    """
    _, rows, dim = target.shape
    chunks = 2 * dim // _CHUNK
    at_once = _THREADS // chunks
    passes = range(rows // at_once)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), plgpu.RefType(SWIZZLED)))
    def start(_: Any, source: Any, indices: Any, target: Any) -> None:
        to_values = 2 * source.type.get_strides_and_offset()[0][1]
        lines = [
            f".reg .b32 row, chunk, place, size, index<{len(passes)}>; .reg .b64 from; .reg .pred seen;",
            f"mov.u32 chunk, %tid.x; div.u32 row, chunk, {chunks}; rem.u32 chunk, chunk, {chunks};",
            "mad.wide.u32 from, row, 4, $1;",
            *(f"ld.global.s32 index{nth}, [from + {4 * at_once * nth}];" for nth in passes),
        ]
        for nth in passes:
            lines += [
                f"setp.ge.s32 seen, index{nth}, 0; selp.u32 size, {_CHUNK}, 0, seen; max.s32 index{nth}, index{nth}, 0;",
                f"mad.wide.u32 from, index{nth}, {2 * dim}, $0; mad.wide.u32 from, chunk, {_CHUNK}, from;",
                _place(dim),
                f"cp.async.cg.shared.global [place], [from], {_CHUNK}, size;",
                f"cp.async.cg.shared.global [place + {2 * rows * dim}], [from + {to_values}], {_CHUNK}, size;",
                f"add.u32 row, row, {at_once};",
            ]
        pointers = map(mgpu.utils.memref_ptr, (source, indices, target))
        mgpu.utils.inline_ptx("{" + "\n".join(lines) + "}", *pointers)

    start(source, indices, target)


def finish_gather() -> None:
    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        mgpu.utils.inline_ptx("cp.async.wait_all;")

    wait()
    plgpu.commit_smem()


def _place(dim: int) -> str:
    """The address of a row's chunk. Within a group, its number is flipped by the bits of the row's."""
    return f"""{{
        .reg .b32 part;
        shr.u32 part, row, 3; mad.lo.u32 place, part, {dim // 64 * _GROUP}, $2;
        shr.u32 part, chunk, 3; mad.lo.u32 place, part, {_GROUP}, place;
        and.b32 part, row, 7; mad.lo.u32 place, part, {_GROUP // 8}, place;
        xor.b32 part, row, chunk; and.b32 part, part, 7; mad.lo.u32 place, part, {_CHUNK}, place;
    }}"""
