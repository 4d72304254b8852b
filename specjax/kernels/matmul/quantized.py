"""A quantized matrix, in the form that a matmul reads."""

import math
from typing import Literal, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from specjax.kernels.invariant import stored
from specjax.pytree import Struct

type Unpacked = tuple[Shaped[Array, "N K"], Float[Array, "N G"], Float[Array, "N G"] | None]
Scheme = Literal["int4", "fp8", "int8"]  # the coarsest first

SPAN = 128  # neighbouring inputs whose codes share words, or the largest power of two that divides a row


class QuantizedMatrix(Struct):
    """Entry `[n, k]` is `(code[n, k] - zero[n, g]) * scale[n, g]`, where g is the group of K / G inputs that k is in.

    Codes are int8 or float8_e4m3fn with no zeros, or 0 to 15 with whole zeros from 0 to 127 and scales that are rounded
    to float16. K is even.

    The layout of the fields is private. A span of a row is cut into as many runs as a word holds codes, and word j has
    the j-th code of each run, the first run's lowest. So one shift and mask of a span's words gives a run, in order.
    """

    codes: Shaped[Array, "N words"]  # signed for int8, which tells it from fp8
    scales: Float[Array, "G N"]
    zeros: Shaped[Array, "G N"] | None

    @classmethod
    def of(cls, codes: Shaped[Array, "N K"], scales: Float[Array, "N G"], zeros: Float[Array, "N G"] | None) -> Self:
        if zeros is None:
            words = _join(lax.bitcast_convert_type(codes, jnp.uint8), 8, jnp.uint16)
            return cls(words.view(jnp.int16) if codes.dtype == jnp.int8 else words, scales.T.astype(jnp.float32), None)
        words = _join(codes, 4, jnp.uint8 if codes.shape[1] % 4 else jnp.uint16)
        return cls(words, scales.T.astype(jnp.float16), zeros.T.astype(jnp.uint16))

    @property
    def kind(self) -> Scheme:
        return "int4" if self.zeros is not None else "int8" if self.codes.dtype == jnp.int16 else "fp8"

    @property
    def bits(self) -> int:
        return 8 if self.zeros is None else 4

    @property
    def shape(self) -> tuple[int, int]:
        rows, words = self.codes.shape
        return rows, words * 8 * self.codes.dtype.itemsize // self.bits

    @property
    def span(self) -> int:
        return math.gcd(self.shape[1], SPAN)

    def band(self, start: Int[Array, ""], rows: int) -> Self:
        def cut(field: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(field, start, rows, axis)

        return type(self)(cut(self.codes, 0), cut(self.scales, 1), None if self.zeros is None else cut(self.zeros, 1))

    def unpack(self) -> Unpacked:
        """The arguments of `of`."""
        rows, inputs = self.shape
        runs = inputs // self.codes.shape[1]
        words = self.codes.reshape(rows, -1, 1, self.span // runs)
        shifts = self.bits * jnp.arange(runs, dtype=words.dtype)[:, None]
        codes = (words >> shifts & 2**self.bits - 1).astype(jnp.uint8).reshape(rows, inputs)
        scales = self.scales.T.astype(jnp.float32)
        if self.zeros is None:
            return codes.view(self._code), scales, None
        return codes, scales, self.zeros.T.astype(jnp.float32)

    def dense(self, dtype: DTypeLike) -> Float[Array, "N K"]:
        codes, scales, zeros = self.unpack()
        groups = codes.astype(jnp.float32).reshape(*scales.shape, -1) - (0 if zeros is None else zeros[..., None])
        return (groups * scales[..., None]).reshape(self.shape).astype(dtype)

    def operand(self, dtype: DTypeLike) -> tuple[Float[Array, "N K"], Float[Array, " N"] | None]:
        """What the Hopper kernels multiply by. A whole row's scale is left out of it, and comes second."""
        codes, scales, zeros = self.unpack()
        groups = codes.astype(jnp.float32).reshape(*scales.shape, -1) - (0 if zeros is None else zeros[..., None])
        if scales.shape[1] == 1:
            return groups.reshape(self.shape).astype(dtype), scales[:, 0]
        return (groups * stored(scales.astype(dtype))[..., None]).reshape(self.shape).astype(dtype), None

    @property
    def _code(self) -> DTypeLike:
        return jnp.int8 if self.kind == "int8" else jnp.float8_e4m3fn


type Weight = Float[Array, "N K"] | QuantizedMatrix


def _join(codes: Shaped[Array, "N K"], bits: int, word: DTypeLike) -> Shaped[Array, "N words"]:
    rows, inputs = codes.shape
    runs = jnp.iinfo(word).bits // bits
    spans = codes.astype(word).reshape(rows, -1, runs, math.gcd(inputs, SPAN) // runs)
    return jnp.asarray(sum(spans[:, :, run] << bits * run for run in range(runs))).reshape(rows, -1)
