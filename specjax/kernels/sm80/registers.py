"""Moves chosen rows between registers and global memory. Pallas moves only whole tiles, wherever the array ends."""

from collections.abc import Iterator
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Float, Int

from specjax.kernels.sm90 import READ_ONLY, Ref


def take_rows(source: Ref, rows: Int[Array, " R"], layout: Any) -> Float[Array, "R C"]:
    """`source[rows]`, in this layout."""
    shape = (len(rows), source.shape[1])

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, layout), return_type=plgpu.ShapeDtypeStruct(shape, source.dtype, layout))
    def take(_: Any, memory: Any, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        vector = ir.VectorType.get((layout.to_mgpu().vector_length,), memory.type.element_type)
        bits = mgpu.utils.bitwidth(vector)
        registers = np.empty_like(rows.registers)
        for index, _, address in _addresses(memory, rows):
            word = mgpu.utils.inline_ptx(f"ld.global.b{bits} $0, [$1];", address, result_types=_integer(bits))
            registers[index] = mgpu.utils.bitcast(word, vector)
        return mgpu.FragmentedArray(_registers=registers, _layout=rows.layout, _is_signed=None)

    return take(source, plgpu.layout_cast(lax.broadcast_in_dim(rows, shape, [0]), layout))


def put_rows(
    target: Ref, rows: Int[Array, " R"], values: Float[Array, "R ..."], layout: Any, skip: Int[Array, ""] | None = None
) -> None:
    """`target[rows] = values`, which have this layout, except where a row is -1 and in the first `skip` columns."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def put(_: Any, memory: Any, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
        for index, row, address in _addresses(memory, rows):
            register = values.registers[index]
            bits = mgpu.utils.bitwidth(register.type)
            ptx = f"{{.reg .pred kept; setp.ge.s32 kept, $0, 0; @kept st.global.b{bits} [$1], $2;}}"
            mgpu.utils.inline_ptx(ptx, row, address, mgpu.utils.bitcast(register, _integer(bits)))

    rows = lax.broadcast_in_dim(rows, values.shape, [0])
    if skip is not None:
        rows = jnp.where(plgpu.broadcasted_iota(jnp.int32, values.shape, 1, layout=layout) < skip, -1, rows)
    put(target, rows, values)


def _addresses(memory: Any, rows: mgpu.FragmentedArray) -> Iterator[tuple[tuple[int, ...], ir.Value, ir.Value]]:
    """For each of a thread's registers, its index, its row and where it lies. A register's entries share a row."""
    element = memory.type.element_type
    strides, _ = memory.type.get_strides_and_offset()
    base = mgpu.utils.memref_ptr(memory)
    places = rows.layout.thread_idxs(rows.shape)
    for (index, register), (_, *column) in zip(np.ndenumerate(rows.registers), places, strict=True):
        row = mgpu.utils.bitcast(mgpu.utils.vector_slice(register, slice(0, 1)), _integer(32))
        offset = arith.muli(arith.extsi(_integer(64), row), mgpu.c(strides[0], _integer(64)))
        if column:
            offset = arith.addi(offset, arith.index_castui(_integer(64), column[0]))
        yield index, row, mgpu.utils.getelementptr(base, [offset], element)


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)
