"""A stored matrix of codes and scales, whichever library wrote it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from specjax.checkpoint.tensor import Rows, Tensor
from specjax.errors import CheckpointError
from specjax.kernels.matmul.quantized import CODE_BITS, QuantizedMatrix, Scheme, Unpacked
from specjax.kernels.matmul.rounding import group_count, round_matrix

type AnyArray = jax.Array | np.ndarray

_GROUP_BYTES: dict[Scheme, int] = {
    "int4": 5,
    "mxfp4": 1,
    "nvfp4": 1,
    "int4-f32": 5,
    "fp8": 4,
    "int8-asym": 5,
    "int8": 4,
}


class Codes(NamedTuple):
    unpacked: tuple[AnyArray, AnyArray, AnyArray | None]  # as `QuantizedMatrix.of` takes them
    order: Int[np.ndarray, " K"] | None = None  # the input that each column belongs to, if they are out of order


def _no_rows(rows: Rows) -> np.ndarray:
    raise CheckpointError("a quantized tensor can only be the matrix of a matmul")


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedTensor(Tensor):
    """Its shape and dtype are those of the matrix that it stands for."""

    read_rows: Callable[[Rows], np.ndarray] = dataclasses.field(default=_no_rows, repr=False)
    scheme: Scheme
    groups: int
    read_codes: Callable[[], Codes] = dataclasses.field(repr=False)

    @property
    def nbytes(self) -> int:
        rows, inputs = self.shape
        global_scale = 4 if self.scheme == "nvfp4" else 0
        return rows * (inputs * CODE_BITS[self.scheme] // 8 + _GROUP_BYTES[self.scheme] * self.groups + global_scale)


def rounded(tensor: Tensor, scheme: Scheme, *, by_token: bool = False) -> QuantizedTensor:
    """The tensor, to be quantized on the device when it is read, unless it is quantized already."""
    if isinstance(tensor, QuantizedTensor):
        return tensor
    groups = group_count(tensor.shape[1], scheme, by_token=by_token)
    return QuantizedTensor(
        tensor.shape,
        tensor.dtype,
        scheme=scheme,
        groups=groups,
        read_codes=lambda: Codes(round_matrix(tensor.read(), scheme, groups)),
    )


def describe(tensor: Tensor) -> str:
    """Tensors can be joined only if this is the same for all."""
    return f"{tensor.scheme} in {tensor.groups} groups" if isinstance(tensor, QuantizedTensor) else "unquantized"


def read_joined(parts: Sequence[QuantizedTensor], label: str) -> tuple[QuantizedMatrix, Int[np.ndarray, " K"] | None]:
    """The matrix that has the rows of all the parts, and the order of its inputs. `label` names them in an error."""
    unpacked, orders = zip(*(part.read_codes() for part in parts), strict=True)
    if not all(np.array_equal(order, orders[0]) for order in orders):
        raise CheckpointError(f"{label} differ in their g_idx, and so cannot be one matmul")
    return jax.block_until_ready(_join(unpacked)), orders[0]


@jax.jit
def _join(parts: Sequence[Unpacked]) -> QuantizedMatrix:
    return QuantizedMatrix.of(*jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts))


@functools.partial(jax.jit, static_argnames="bits")
def fields_of(words: AnyArray, bits: int) -> jax.Array:
    """The unsigned numbers that are packed into each word along the last axis, from the lowest bits up."""
    shifts = jnp.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    return ((words[..., None] >> shifts) & (2**bits - 1)).astype(jnp.uint8).reshape(*words.shape[:-1], -1)
