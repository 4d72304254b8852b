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

_MATRIX = plgpu.Layout.WGMMA
_SIGN = 0x8000
_FP8 = jnp.finfo(jnp.float8_e4m3fn)
# In bfloat16, E2M1's bits read as 2 ** -126 times their value. A scale makes up for most of that, in the multiplication
# that it needs anyway, and the sum for the rest. Scales from 2 ** -86 to 2 ** 41 stay exact, and larger ones overflow.
_IN_SCALE, _IN_SUM = 2.0**86, 2.0**40


def decode(
    words: Shaped[Array, "rows words"], kind: Scheme, dtype: DTypeLike, layout: Any = _MATRIX, axis: int = 1
) -> Float[Array, "rows span"]:
    """A span's codes: 8-bit ones as they are, int4 as `biased` would give it, and mxfp4 for `decode_scales`.

    The span lies along `axis`, and in `layout` a register holds two neighbouring words of it.
    """

    def moved(left: int, mask: int, ones: int) -> Array:
        return move_bits(words, left, mask, ones, layout)

    def floats(bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, dtype)

    def int4(start: int) -> Array:
        return floats(moved(-start, 0xF, _bias(dtype)))

    def int8(start: int) -> Array:
        # bfloat16 has no room for an eighth bit, and that bit counts -128.
        rest, sign = (floats(moved(-start, mask, _bias(dtype))) for mask in (0x7F, 0x80))
        return rest - sign

    def fp8(start: int) -> Array:
        wide = jnp.finfo(dtype)
        place = wide.nmant - _FP8.nmant
        bits = moved(place - start, 0x7F << place, 0) | moved(8 - start, _SIGN, 0)
        return floats(bits) * 2.0 ** (_FP8.minexp - wide.minexp)

    def mxfp4(start: int) -> Array:
        if dtype == jnp.bfloat16:
            # One multiplication puts a copy of the code at the sign, and another at the end of the exponent.
            place = start % 8
            return floats(copy_bits(words, start - place, 0xF << place, 0x1040 >> place, _SIGN | 0x1C0, layout))
        return floats(moved(9 - start, 0xE00, 0) | moved(12 - start, _SIGN, 0)) * 2.0**14

    run, bits = {"int4": (int4, 4), "mxfp4": (mxfp4, 4), "int8": (int8, 8), "fp8": (fp8, 8)}[kind]
    return jnp.concatenate([run(start) for start in range(0, 16, bits)], axis=axis)


def decode_scales(scales: Shaped[Array, " rows"], kind: Scheme, dtype: DTypeLike) -> Float[Array, " rows"]:
    """What multiplies the result of `decode`, before the sum."""
    if kind != "mxfp4":
        return scales.astype(jnp.float32).astype(dtype)
    powers = lax.bitcast_convert_type(scales.astype(jnp.uint16) * 128, jnp.bfloat16)
    return powers * _IN_SCALE if dtype == jnp.bfloat16 else powers.astype(jnp.float32).astype(dtype)


def sum_factor(kind: Scheme, dtype: DTypeLike) -> float:
    """What multiplies the sum."""
    return _IN_SUM if kind == "mxfp4" and dtype == jnp.bfloat16 else 1.0


def biased(zeros: Shaped[Array, " rows"], dtype: DTypeLike) -> Float[Array, " rows"]:
    """Whole numbers below 128, plus the power of two from which `dtype` counts in ones."""
    return lax.bitcast_convert_type(zeros | _bias(dtype), dtype)


def _bias(dtype: DTypeLike) -> int:
    return int(np.array(2 ** jnp.finfo(dtype).nmant, dtype).view(np.uint16))


def move_bits(
    words: Shaped[Array, "rows words"], left: int, mask: int, ones: int, layout: Any
) -> Shaped[Array, "rows words"]:
    """`words << left & mask | ones`, for a mask that keeps none of the bits shifted in.

    Written in Pallas, this would shift each half of a register by itself and take two instructions for the logic.
    """
    shift = f"shl.b32 $0, $1, {left};" if left > 0 else f"shr.b32 $0, $1, {-left};"
    ptx = f"{shift} lop3.b32 $0, $0, {mask * 0x10001}, {ones * 0x10001}, (0xf0 & 0xcc) | 0xaa;"
    return _on_pairs(ptx, words, layout)


def copy_bits(
    words: Shaped[Array, "rows words"], right: int, mask: int, factor: int, kept: int, layout: Any
) -> Shaped[Array, "rows words"]:
    """`(words >> right & mask) * factor & kept`, for a product that fits in a word."""
    ptx = f"shr.b32 $0, $1, {right}; and.b32 $0, $0, {mask * 0x10001}; mul.lo.u32 $0, $0, {factor};"
    return _on_pairs(f"{ptx} and.b32 $0, $0, {kept * 0x10001};", words, layout)


def _on_pairs(ptx: str, words: Shaped[Array, "rows words"], layout: Any) -> Shaped[Array, "rows words"]:
    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout))
    def move(_: Any, fragments: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        whole = ir.IntegerType.get_signless(32)
        registers = np.empty_like(fragments.registers)
        for index, pair in np.ndenumerate(fragments.registers):
            moved = mgpu.utils.inline_ptx(ptx, mgpu.utils.bitcast(pair, whole), result_types=whole)
            registers[index] = mgpu.utils.bitcast(moved, pair.type)
        return mgpu.FragmentedArray(_registers=registers, _layout=fragments.layout, _is_signed=fragments.is_signed)

    return move(words)
