"""A quantized matrix, in the form that a matmul reads."""

import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from specjax.kernels.invariant import stored
from specjax.kernels.matmul.float4 import e2m1_values, e8m0_values
from specjax.pytree import Struct

# Codes, scales, and the zeros or the global scales of a scheme that has them. All are cut alike, by row and group.
type Unpacked = tuple[Shaped[Array, "N K"], Shaped[Array, "N G"], Shaped[Array, "N G"] | None]
Scheme = Literal["int4", "mxfp4", "nvfp4", "int4-f32", "fp8", "int8-asym", "int8"]  # the coarsest first

SPAN = 128  # neighbouring inputs whose codes share words, or the largest power of two that divides a row
CODE_BITS: dict[Scheme, int] = {"int4": 4, "mxfp4": 4, "nvfp4": 4, "int4-f32": 4, "fp8": 8, "int8-asym": 8, "int8": 8}
CODE_DTYPES: dict[Scheme, DTypeLike] = {  # of unpacked codes
    "int4": jnp.uint8,
    "mxfp4": jnp.uint8,
    "nvfp4": jnp.uint8,
    "int4-f32": jnp.uint8,
    "fp8": jnp.float8_e4m3fn,
    "int8-asym": jnp.int8,
    "int8": jnp.int8,
}


class QuantizedMatrix(Struct):
    """Entry `[n, k]` is `(code[n, k] - zero[n, g]) * scale[n, g]`, where g is the group of K / G inputs that k is in.

    K is even. The types of the arguments of `of` say which scheme it is:

        scheme      codes           scales                      third
        int8, fp8   int8, e4m3      floats                      None
        int8-asym   int8            floats                      whole zeros from -128 to 127, as floats
        int4        0 to 15         floats, rounded to float16  whole zeros from 0 to 127, as floats
        int4-f32    0 to 15         floats                      zeros in uint8
        mxfp4       E2M1, in uint8  E8M0, in uint8              None
        nvfp4       E2M1, in uint8  e4m3                        what multiplies the scales, the same all along a row

    The layout of the fields is private. A span of a row is cut into as many runs as a word holds codes, and word j has
    the j-th code of each run, the first run's lowest. So one shift and mask of a span's words gives a run, in order.
    """

    codes: Shaped[Array, "N words"]  # signed for 8-bit integers, which tells them from fp8
    scales: Shaped[Array, "G N"]  # bytes for 4-bit floats, which tells them from int4
    zeros: Shaped[Array, "G N"] | None
    global_scales: Float[Array, "1 N"] | None = (
        None  # for each row, since matrices that are joined each bring their own
    )

    @classmethod
    def of(cls, codes: Shaped[Array, "N K"], scales: Shaped[Array, "N G"], third: Shaped[Array, "N G"] | None) -> Self:
        if codes.dtype in (jnp.int8, jnp.float8_e4m3fn):
            words = _join(lax.bitcast_convert_type(codes, jnp.uint8), 8, jnp.uint16)
            words = words.view(jnp.int16) if codes.dtype == jnp.int8 else words
            return cls(words, scales.T.astype(jnp.float32), None if third is None else third.T.astype(jnp.int8))
        words = _join(codes, 4, jnp.uint8 if codes.shape[1] % 4 else jnp.uint16)
        if third is None:
            return cls(words, scales.T, None)
        if scales.dtype == jnp.float8_e4m3fn:
            return cls(words, scales.view(jnp.uint8).T, None, third[:, :1].T.astype(jnp.float32))
        if third.dtype == jnp.uint8:
            return cls(words, scales.T.astype(jnp.float32), third.T)
        return cls(words, scales.T.astype(jnp.float16), third.T.astype(jnp.uint16))

    @property
    def kind(self) -> Scheme:
        if self.scales.dtype == jnp.uint8:
            return "mxfp4" if self.global_scales is None else "nvfp4"
        if self.codes.dtype == jnp.int16:
            return "int8" if self.zeros is None else "int8-asym"
        if self.zeros is None:
            return "fp8"
        return "int4" if self.scales.dtype == jnp.float16 else "int4-f32"

    @property
    def bits(self) -> int:
        return CODE_BITS[self.kind]

    @property
    def shape(self) -> tuple[int, int]:
        rows, words = self.codes.shape
        return rows, words * 8 * self.codes.dtype.itemsize // self.bits

    @property
    def span(self) -> int:
        return math.gcd(self.shape[1], SPAN)

    def band(self, start: Int[Array, ""], rows: int) -> Self:
        def cut(field: Array) -> Array:
            return lax.dynamic_slice_in_dim(field, start, rows, axis=1)

        codes = lax.dynamic_slice_in_dim(self.codes, start, rows)
        return type(self)(codes, *jax.tree.map(cut, (self.scales, self.zeros, self.global_scales)))

    def take(self, rows: Int[Array, " R"]) -> Self:
        fields = jax.tree.map(
            lambda field: field.at[:, rows].get(mode="clip"), (self.scales, self.zeros, self.global_scales)
        )
        return type(self)(self.codes.at[rows].get(mode="clip"), *fields)

    def unpack(self) -> Unpacked:
        """The arguments of `of`."""
        rows, inputs = self.shape
        runs = inputs // self.codes.shape[1]
        words = self.codes.reshape(rows, -1, 1, self.span // runs)
        shifts = self.bits * jnp.arange(runs, dtype=words.dtype)[:, None]
        codes = (words >> shifts & 2**self.bits - 1).astype(jnp.uint8).reshape(rows, inputs)
        scales = self.scales.T
        if self.global_scales is not None:
            return codes, scales.view(jnp.float8_e4m3fn), jnp.broadcast_to(self.global_scales.T, scales.shape)
        if self.kind == "mxfp4":
            return codes, scales, None
        zeros = (
            None if self.zeros is None else self.zeros.T.astype(jnp.uint8 if self.kind == "int4-f32" else jnp.float32)
        )
        return codes.view(CODE_DTYPES[self.kind]), scales.astype(jnp.float32), zeros

    def dense(self, dtype: DTypeLike) -> Float[Array, "N K"]:
        groups, scales = self._factors()
        return (groups * scales[..., None]).reshape(self.shape).astype(dtype)

    def operand(self, dtype: DTypeLike) -> tuple[Float[Array, "N K"], Float[Array, " N"] | None]:
        """What the Hopper kernels multiply by. A whole row's scale is left out of it, and comes second."""
        groups, scales = self._factors()
        if scales.shape[1] == 1:
            return groups.reshape(self.shape).astype(dtype), scales[:, 0]
        return (groups * stored(scales.astype(dtype))[..., None]).reshape(self.shape).astype(dtype), None

    def _factors(self) -> tuple[Float[Array, "N G size"], Float[Array, "N G"]]:
        """The values of the codes and of their scales, in float32."""
        codes, scales, third = self.unpack()
        if self.kind in ("mxfp4", "nvfp4"):
            values = e8m0_values(scales) if third is None else scales.astype(jnp.float32) * third
            return e2m1_values(codes).reshape(*scales.shape, -1), values
        return codes.astype(jnp.float32).reshape(*scales.shape, -1) - (0 if third is None else third[..., None]), scales


type Weight = Float[Array, "N K"] | QuantizedMatrix


def _join(codes: Shaped[Array, "N K"], bits: int, word: DTypeLike) -> Shaped[Array, "N words"]:
    rows, inputs = codes.shape
    runs = jnp.iinfo(word).bits // bits
    spans = codes.astype(word).reshape(rows, -1, runs, math.gcd(inputs, SPAN) // runs)
    return jnp.asarray(sum(spans[:, :, run] << bits * run for run in range(runs))).reshape(rows, -1)
