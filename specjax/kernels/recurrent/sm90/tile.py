"""A warpgroup's tile of one head's state, in registers: all of its keys' axis, and 32 of its values'.

A warp has 8 columns, and a thread two of them in every eighth group of four rows. So a column is summed within a warp,
and the warps never wait for each other. The multiply-adds are spelled out: left to join products with sums, the
compiler could choose differently in two kernels.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float

from specjax.kernels.recurrent.sm90.lines import either
from specjax.kernels.sm90 import Ref

COLUMNS = 32

TILE = plgpu.Layout.TILED(plgpu.Tiling(((32, 32), (32, 8), (4, 2))), warp_dims=(-5,), lane_dims=(-4, -3), vector_dim=-1)
# A thread's sums over its own rows.
_SUMS = plgpu.Layout.TILED(plgpu.Tiling(((8, 32), (8, 8), (2,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1)
_VALUE = _SUMS.reduce(0)
_KEY = plgpu.Layout.TILED(
    plgpu.Tiling(((32,), (4,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2, plgpu.Replicated(4)), vector_dim=-1
)
_CHAINS = 2  # of dependent multiply-adds, for each sum

type Tile = Float[Array, "K 32"]
type Key = Float[Array, " K"]
type Value = Float[Array, " 32"]


def load_tile(ref: Ref, resumes: Array) -> Tile:
    return either(resumes, plgpu.load(ref, layout=TILE, optimized=False), 0)


def load_key(ref: Ref) -> Key:
    return plgpu.load(ref, layout=_KEY, optimized=False)


def load_value(ref: Ref) -> Value:
    return plgpu.load(ref, layout=_VALUE, optimized=False)


def read(state: Tile, key: Key) -> Value:
    """`key @ state`"""

    @plgpu.inline_mgpu(arg_types=(TILE, _KEY), return_type=plgpu.ShapeDtypeStruct((8, COLUMNS), state.dtype, _SUMS))
    def own_sums(_: Any, state: mgpu.FragmentedArray, key: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        sums: list[Any] = []
        for row, factor in zip(state.registers.flat, _factors(key, state), strict=True):
            sums.append(llvm.fmul(row, factor) if len(sums) < _CHAINS else llvm.intr_fma(row, factor, sums[-_CHAINS]))
        layout = _SUMS.to_mgpu()
        registers = np.full(layout.registers_shape((8, COLUMNS)), llvm.fadd(*sums[-_CHAINS:]), object)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return own_sums(state, key).sum(axis=0)


def add_outer(state: Tile, key: Key, value: Value) -> Tile:
    """`state + key[:, None] * value`"""

    @plgpu.inline_mgpu(
        arg_types=(TILE, _KEY, _VALUE), return_type=plgpu.ShapeDtypeStruct(state.shape, state.dtype, TILE)
    )
    def add(_: Any, state: mgpu.FragmentedArray, key: mgpu.FragmentedArray, value: Any) -> mgpu.FragmentedArray:
        [pair] = value.registers.flat
        registers = np.empty_like(state.registers)
        for (index, row), factor in zip(np.ndenumerate(state.registers), _factors(key, state), strict=True):
            registers[index] = llvm.intr_fma(factor, pair, row)
        return mgpu.FragmentedArray(_registers=registers, _layout=state.layout, _is_signed=None)

    return add(state, key, value)


def meet_in_warp() -> None:
    """One thread stores a value for all that hold it. After this, the others can load it."""
    plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()


def _factors(key: mgpu.FragmentedArray, state: mgpu.FragmentedArray) -> list[Any]:
    """The key's entry for each of a thread's rows, for both of its columns."""
    pair = state.registers.flat[0].type
    entries = [vector.extract(four, [], [index]) for four in key.registers.flat for index in range(4)]
    return [vector.broadcast(pair, entry) for entry in entries]
