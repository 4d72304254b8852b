"""One token's band of outputs, with a pair of them in each thread. Threads past the band's end hold anything."""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Float

from specjax.kernels.sm90 import READ_ONLY, Ref

type Pairs = Float[Array, " 256"]

_THREADS = 128
SHAPE = (2 * _THREADS,)
LAYOUT = plgpu.Layout.WG_STRIDED(SHAPE, vec_size=2)


def of_product(sums: Float[Array, "64 band"]) -> Pairs:
    """Every eighth row must be the token's. The first four threads of each warp then have all the pairs."""

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=plgpu.ShapeDtypeStruct(SHAPE, sums.dtype, LAYOUT))
    def choose(_: Any, sums: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        source = arith.andi(thread(), mgpu.c(3, _word()))
        chosen, *later = (_of_lane(register, source) for register in sums.registers.reshape(-1, 2)[:, 0])
        for tile, register in enumerate(later, 1):
            is_reached = arith.cmpi(arith.CmpIPredicate.uge, thread(), mgpu.c(4 * tile, _word()))
            chosen = arith.select(is_reached, register, chosen)
        return _as_pairs(chosen)

    return choose(sums)


def load(band: Ref) -> Pairs:
    """Of 16-bit entries in global memory."""

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,), return_type=plgpu.ShapeDtypeStruct(SHAPE, band.dtype, LAYOUT))
    def run(_: Any, memory: Any) -> mgpu.FragmentedArray:
        index = arith.minui(thread(), mgpu.c(band.shape[0] // 2 - 1, _word()))
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memory), [index], _word())
        word = mgpu.utils.inline_ptx("ld.global.b32 $0, [$1];", address, result_types=_word(), has_side_effects=True)
        return _as_pairs(mgpu.utils.bitcast(word, ir.VectorType.get((2,), memory.type.element_type)))

    return run(band)


def store(band: Ref, y: Pairs, *, flipped: bool = False) -> None:
    """A word for each pair of 16-bit entries, which other blocks may be looking at."""
    words = band.shape[0] * band.dtype.itemsize // 4
    ptx = f"""{{
        .reg .pred inside; .reg .b32 word; .reg .b64 to;
        setp.lt.u32 inside, $1, {words}; mad.wide.u32 to, $1, 4, $0; {"not" if flipped else "mov"}.b32 word, $2;
        @inside st.relaxed.gpu.global.b32 [to], word;
    }}"""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LAYOUT))
    def run(_: Any, memory: Any, y: mgpu.FragmentedArray) -> None:
        mgpu.utils.inline_ptx(ptx, mgpu.utils.memref_ptr(memory), thread(), mgpu.utils.bitcast(y.registers[0], _word()))

    run(band, y)


def thread() -> ir.Value:
    """Within its warpgroup."""
    return arith.andi(mgpu.thread_idx(), mgpu.c(_THREADS - 1, _word()))


def _of_lane(pair: ir.Value, lane: ir.Value) -> ir.Value:
    ptx = """{
        .reg .b32 low, high;
        mov.b64 {low, high}, $1;
        shfl.sync.idx.b32 low, low, $2, 31, -1;
        shfl.sync.idx.b32 high, high, $2, 31, -1;
        mov.b64 $0, {low, high};
    }"""
    wide = ir.IntegerType.get_signless(64)
    moved = mgpu.utils.inline_ptx(ptx, mgpu.utils.bitcast(pair, wide), lane, result_types=wide, has_side_effects=True)
    return mgpu.utils.bitcast(moved, pair.type)


def _as_pairs(register: ir.Value) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray(_registers=np.array([register], object), _layout=LAYOUT.to_mgpu(), _is_signed=None)


def _word() -> ir.Type:
    return ir.IntegerType.get_signless(32)
