"""A warpgroup's tile of one head's state, in registers: all of its keys' axis, and 32 of its values'.

A warp has 8 columns, and a thread two of them in every eighth group of four rows. So a column is summed within a warp,
and the warps never wait for each other. A tile lies in memory as it does in the registers, for loads of whole lines.
So only these kernels can read a state that they wrote; see `as_matrix`.

The multiply-adds are spelled out. Left to join products with sums, the compiler could round two kernels apart.
"""

import itertools
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float

from specjax.kernels.sm90 import Ref

COLUMNS = 32

_TILE = plgpu.Layout.TILED(plgpu.Tiling(((512,), (128,), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
# Eight rows, of which a thread has one.
BY_LANE = plgpu.Layout.TILED(plgpu.Tiling(((8, 32), (8, 8), (2,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1)
_VALUE = BY_LANE.reduce(0)
_KEY = plgpu.Layout.TILED(
    plgpu.Tiling(((32,), (4,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2, plgpu.Replicated(4)), vector_dim=-1
)

type Tile = Float[Array, " K*32"]
type Key = Float[Array, " K"]
type Sums = Float[Array, "8 32"]
type Value = Float[Array, " 32"]


def in_tiles(states: Float[Array, "... K V"]) -> Float[Array, "... tiles K*32"]:
    return states.reshape(*states.shape[:-2], -1, states.shape[-2] * COLUMNS)


def as_matrix(state: Tile) -> Float[Array, "K 32"]:
    """What a tile means. The kernels never need this."""
    run, half, warp, lane_row, lane_column, row, column = range(7)
    order = run, lane_row, half, row, warp, lane_column, column
    return state.reshape(-1, 2, 4, 8, 4, 2, 2).transpose(order).reshape(-1, COLUMNS)


def load_tile(ref: Ref) -> Tile:
    return plgpu.load(ref, layout=_TILE, optimized=False)


def load_key(ref: Ref) -> Key:
    return plgpu.load(ref, layout=_KEY, optimized=False)


def load_value(ref: Ref) -> Value:
    return plgpu.load(ref, layout=_VALUE, optimized=False)


def read(state: Tile, key: Key) -> Sums:
    """`key @ state`, still to be summed over its first axis."""

    @plgpu.inline_mgpu(arg_types=(_TILE, _KEY), return_type=plgpu.ShapeDtypeStruct((8, COLUMNS), state.dtype, BY_LANE))
    def own_sums(_: Any, state: mgpu.FragmentedArray, key: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        sums: list[Any] = []
        for entry, factor in zip(_entries(state), _twice(_entries(key)), strict=True):
            sums.append(llvm.fmul(entry, factor) if len(sums) < 4 else llvm.intr_fma(entry, factor, sums[-4]))
        # Each column's sum was two chains, so that a multiply-add need not wait for the one before.
        return _array([llvm.fadd(sums[-4], sums[-2]), llvm.fadd(sums[-3], sums[-1])], BY_LANE, (8, COLUMNS))

    return own_sums(state, key)


def add_outer(state: Tile, key: Key, value: Value) -> Tile:
    """`state + key[:, None] * value`"""

    @plgpu.inline_mgpu(
        arg_types=(_TILE, _KEY, _VALUE), return_type=plgpu.ShapeDtypeStruct(state.shape, state.dtype, _TILE)
    )
    def add(_: Any, state: mgpu.FragmentedArray, key: mgpu.FragmentedArray, value: Any) -> mgpu.FragmentedArray:
        terms = zip(_twice(_entries(key)), itertools.cycle(_entries(value)), _entries(state))
        return _array([llvm.intr_fma(*term) for term in terms], _TILE, state.shape)

    return add(state, key, value)


def meet_in_warp() -> None:
    """One thread stores a value for all that hold it. After this, the others can load it."""
    plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()


def _entries(array: mgpu.FragmentedArray) -> list[Any]:
    """A thread's own. Those of a tile go through its rows, with two columns in each."""
    return [vector.extract(each, [], [index]) for each in array.registers.flat for index in range(each.type.shape[0])]


def _twice(entries: list[Any]) -> list[Any]:
    return [entry for entry in entries for _ in range(2)]


def _array(entries: list[Any], layout: Any, shape: tuple[int, ...]) -> mgpu.FragmentedArray:
    tiled = layout.to_mgpu()
    kind = tiled.registers_element_type(entries[0].type)
    registers = np.empty(tiled.registers_shape(shape), object)
    for index, own in zip(np.ndindex(registers.shape), itertools.batched(entries, tiled.vector_length), strict=True):
        registers[index] = vector.from_elements(kind, own)
    return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=None)
