"""A stored tensor that has not been read yet."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax.errors import ConfigError

FLOATS = (np.dtype(jnp.float32), np.dtype(jnp.bfloat16), np.dtype(jnp.float16))


@dataclasses.dataclass(frozen=True)
class Tensor:
    """`read` keeps no file open and nothing cached, so memory is held only as long as the caller holds the result."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray] = dataclasses.field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def float_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that a user named, if weights can have it."""
    for candidate in FLOATS:
        if dtype == candidate.name if isinstance(dtype, str) else dtype == candidate:
            return candidate
    raise ConfigError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
