"""A stored tensor that has not been read yet."""

import dataclasses
import math
from collections.abc import Callable
from types import EllipsisType

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax.errors import ConfigError

FLOATS = (np.dtype(jnp.float32), np.dtype(jnp.bfloat16), np.dtype(jnp.float16))

_BLOCK_BYTES = 4 << 20

# A run of rows, with its start and stop given, or the whole tensor.
type Rows = slice | EllipsisType


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Reading keeps no file open and nothing cached, so memory is held only as long as the caller holds the result."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[Rows], np.ndarray] = dataclasses.field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return self.read_rows(...)

    def blocks(self) -> list[Rows]:
        """Runs of a few megabytes that cover the tensor. A small model's embedding can be a third of its weights."""
        if self.nbytes <= _BLOCK_BYTES:
            return [...]
        length = self.shape[0]
        step = max(1, _BLOCK_BYTES * length // self.nbytes)
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def float_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that a user named, if weights can have it."""
    for candidate in FLOATS:
        if dtype == candidate.name if isinstance(dtype, str) else dtype == candidate:
            return candidate
    raise ConfigError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
