"""Copies into shared memory with `cp.async`, in which each of a warpgroup's threads moves 16 bytes at a time.

Pallas has such copies too, but only when it lowers for a card older than Hopper, and it neither stops them at a
row nor gathers. These are the same on every card.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.kernels.sm90 import READ_ONLY, Ref, swizzled

_THREADS = 128
_CHUNK = 16  # bytes of one copy, and of the pieces that the swizzle moves
_LINE = 128  # bytes of all banks, and of the widest swizzle


def start_copy(
    source: Ref, target: Ref, first: Int[Array, ""] | int = 0, count: Int[Array, ""] | None = None, plain: bool = False
) -> None:
    """The source's rows from `first` on. Past `count` of them nothing is read, and the target gets zeros.

    The target is `swizzled`, unless it is `plain`.
    """
    scalar = plgpu.Layout.WG_SPLAT(())
    bounds = [jnp.int32(each) for each in (first, count) if each is not None]

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, _ref_type(target, plain), [scalar] * len(bounds)))
    def start(_: Any, source_memory: Any, target_memory: Any, bounds: list[mgpu.FragmentedArray]) -> None:
        stride = _row_stride(source_memory)

        def locate(row: int) -> str:
            find = f"add.s64 from, base, {row * stride};"
            if not row:
                find = f"add.s32 index, row, $2; mad.wide.s32 base, index, {stride}, base; {find}"
            if count is None:
                return find
            return f"{find} add.s32 index, row, {row}; setp.lt.s32 wanted, index, $3;"

        pointers = map(mgpu.utils.memref_ptr, (source_memory, target_memory))
        ptx = _copies(target, plain, locate, fills=count is not None)
        mgpu.utils.inline_ptx(ptx, *pointers, *(each.registers.item() for each in bounds))

    start(source, target, bounds)


def start_gather(source: Ref, target: Ref, indices: Ref) -> None:
    """Row r of a `swizzled` target becomes the row `indices[r]` rows after the source's first, or zeros for -1."""

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, _ref_type(target, plain=False), READ_ONLY))
    def start(_: Any, *memories: Any) -> None:
        stride = _row_stride(memories[0])

        def locate(row: int) -> str:
            return f"""
                mad.wide.s32 from, row, 4, $2; ld.global.nc.s32 index, [from + {4 * row}];
                setp.ge.s32 wanted, index, 0; max.s32 index, index, 0; mad.wide.s32 from, index, {stride}, base;"""

        mgpu.utils.inline_ptx(_copies(target, False, locate, fills=True), *map(mgpu.utils.memref_ptr, memories))

    start(source, target, indices)


def end_group() -> None:
    """The copies since the last call are one group, even if there are none."""
    plgpu.inline_mgpu()(lambda _: mgpu.utils.inline_ptx("cp.async.commit_group;"))()


def wait_for_groups(pending: int) -> None:
    """Until all but the latest `pending` groups have landed, and the warpgroup's every thread has come this far."""

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        mgpu.utils.inline_ptx(f"cp.async.wait_group {pending};")
        mgpu.utils.warpgroup_barrier()

    wait()


def wait_for_warpgroup() -> None:
    """Until all of its threads have come this far. Each then sees what the others stored."""
    plgpu.inline_mgpu()(lambda _: mgpu.utils.warpgroup_barrier())()


def wait_for_block() -> None:
    """The same for all of a block's warpgroups."""
    plgpu.inline_mgpu()(lambda _: mgpu.utils.inline_ptx("bar.sync 0;", convergent=True))()


def _ref_type(target: Ref, plain: bool) -> plgpu.RefType:
    return plgpu.RefType(() if plain else swizzled(target.shape[1], target.dtype.itemsize))


def _log(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def _row_stride(memory: Any) -> int:
    """In bytes."""
    strides, _ = memory.type.get_strides_and_offset()
    return int(strides[-2] * mgpu.utils.bytewidth(memory.type.element_type))


def _copies(target: Ref, plain: bool, locate: Callable[[int], str], fills: bool) -> str:
    """PTX that fills the target at $1 from the source at $0, a pass of as many rows as the threads cover at a time.

    A swizzled target is tiles of 8 rows by one panel, in which a chunk's number is flipped by the bits of its line's.
    `locate` sets `from` for the row so many after the thread's first, and if the copy `fills` with zeros, `wanted`.
    The assembler leaves a division by a constant as dozens of instructions, so these are shifts.
    """
    rows, columns = target.shape
    row_bytes = columns * target.dtype.itemsize
    panel = row_bytes if plain else math.gcd(row_bytes, _LINE)
    chunks = panel // _CHUNK
    at_once = _THREADS // chunks
    assert at_once * panel == _THREADS * _CHUNK
    lines = [
        ".reg .b32 row, chunk, to, part, index, size; .reg .b64 base, from; .reg .pred inside, wanted;",
        f"mov.u32 chunk, %tid.x; and.b32 chunk, chunk, {_THREADS - 1};",
        f"shr.u32 row, chunk, {_log(chunks)}; and.b32 chunk, chunk, {chunks - 1};",
        f"mad.wide.u32 base, chunk, {_CHUNK}, $0;",
        f"and.b32 to, row, 7; mul.lo.u32 to, to, {panel};",
        "" if plain else f"shr.u32 part, to, {_log(_LINE)}; xor.b32 chunk, chunk, part;",
        f"mad.lo.u32 to, chunk, {_CHUNK}, to;",
        f"shr.u32 part, row, 3; mad.lo.u32 to, part, {8 * row_bytes}, to; add.u32 to, to, $1;",
    ]
    for row in range(0, rows, at_once):
        lines.append(locate(row))
        if fills:
            lines.append(f"selp.u32 size, {_CHUNK}, 0, wanted;")
        guard = ""
        if row + at_once > rows:
            lines.append(f"setp.lt.u32 inside, row, {rows - row};")
            guard = "@inside "
        for start in range(0, row_bytes, panel):
            operands = f"[to + {row * row_bytes + 8 * start}], [from + {start}], {_CHUNK}{', size' if fills else ''}"
            lines.append(f"{guard}cp.async.cg.shared.global.L2::128B {operands};")
    return "{" + "\n".join(lines) + "}"
