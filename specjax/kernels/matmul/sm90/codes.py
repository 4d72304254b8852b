"""Turning a `QuantizedMatrix`'s words into half-precision floats in a kernel's registers.

A GPU's conversion instructions are too slow to keep up with its memory. So a code is masked into the bits of a float
instead, two at a time, and an exact subtraction or multiplication gives its value.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from specjax.kernels.matmul.quantized import Scheme

_SIGN = 0x8000
_FP8 = jnp.finfo(jnp.float8_e4m3fn)


def decode(words: Shaped[Array, "rows words"], kind: Scheme, dtype: DTypeLike) -> Float[Array, "rows span"]:
    """A span's codes: 8-bit ones as they are, and 4-bit ones as `biased` would give them."""

    def floats(bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, dtype)

    def int4(start: int) -> Array:
        return floats(move_bits(words, -start, 0xF, _bias(dtype)))

    def int8(start: int) -> Array:
        # bfloat16 has no room for an eighth bit, and that bit counts -128.
        rest, sign = (floats(move_bits(words, -start, mask, _bias(dtype))) for mask in (0x7F, 0x80))
        return rest - sign

    def fp8(start: int) -> Array:
        wide = jnp.finfo(dtype)
        place = wide.nmant - _FP8.nmant
        bits = move_bits(words, place - start, 0x7F << place, 0) | move_bits(words, 8 - start, _SIGN, 0)
        return floats(bits) * 2.0 ** (_FP8.minexp - wide.minexp)

    run, bits = {"int4": (int4, 4), "int8": (int8, 8), "fp8": (fp8, 8)}[kind]
    return jnp.concatenate([run(start) for start in range(0, 16, bits)], axis=1)


def biased(zeros: Shaped[Array, " rows"], dtype: DTypeLike) -> Float[Array, " rows"]:
    """Whole numbers below 128, plus the power of two from which `dtype` counts in ones."""
    return lax.bitcast_convert_type(zeros | _bias(dtype), dtype)


def _bias(dtype: DTypeLike) -> int:
    return int(np.array(2 ** jnp.finfo(dtype).nmant, dtype).view(np.uint16))


def move_bits(words: Shaped[Array, "rows words"], left: int, mask: int, ones: int) -> Shaped[Array, "rows words"]:
    """`words << left & mask | ones`, for a mask that keeps none of the bits shifted in.

    Written in Pallas, this would shift each half of a register by itself and take two instructions for the logic.
    """
    shift = f"shl.b32 $0, $1, {left};" if left > 0 else f"shr.b32 $0, $1, {-left};"
    ptx = f"{shift} lop3.b32 $0, $0, {mask * 0x10001}, {ones * 0x10001}, (0xf0 & 0xcc) | 0xaa;"
    layout = plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout))
    def move(_: Any, fragments: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        whole = ir.IntegerType.get_signless(32)
        registers = np.empty_like(fragments.registers)
        for index, pair in np.ndenumerate(fragments.registers):
            moved = mgpu.utils.inline_ptx(ptx, mgpu.utils.bitcast(pair, whole), result_types=whole)
            registers[index] = mgpu.utils.bitcast(moved, pair.type)
        return mgpu.FragmentedArray(_registers=registers, _layout=fragments.layout, _is_signed=fragments.is_signed)

    return move(words)
