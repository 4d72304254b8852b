"""What a recurrent layer hands to its cache. Nothing is computed on it yet, so that a kernel can do every step."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from specjax.pytree import Struct, static

LENGTH_EPS = 1e-6  # is added to the square of a query's or a key's length


@dataclasses.dataclass(frozen=True)
class RecurrentSpec:
    """The state of one recurrent layer, and the last inputs of its convolution, for one row on one device."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int
    dtype: np.dtype  # of the inputs; the state is always float32

    @property
    def channels(self) -> int:
        return self.heads * self.value_dim + 2 * self.key_heads * self.key_dim


class Columns(Struct):
    """Some neighbouring outputs of a matmul. A kernel reads them in place, where a slice would cost a launch."""

    whole: Float[Array, "B Q N"]
    start: int = static(default=0)

    def first(self, count: int) -> Float[Array, "B Q count"]:
        return self.whole[..., self.start : self.start + count]


class GatedNorm(Struct):
    """An RMS norm and a SiLU gate. A weight as long as one group serves every group."""

    gate: Columns
    weight: Float[Array, " _"]
    eps: float = static()
    gate_first: bool = static()


class Starts(NamedTuple):
    """Among the convolution's channels."""

    queries: int
    keys: int
    values: int


class Tokens(Struct):
    """A layer's projections of its tokens, and its small weights for this device's heads, in the model's dtype."""

    channels: Columns
    step_sizes: Columns
    strengths: Columns | None  # only for a gated delta net, whose queries and keys are also scaled to a fixed length
    taps: Float[Array, "C W"]
    bias: Float[Array, " C"] | None
    log_rates: Float[Array, " H"]  # of decay
    step_bias: Float[Array, " H"]
    skip: Float[Array, " H"] | None  # only for Mamba-2: the share of a value that goes straight to the output
    head_norm: GatedNorm | None  # of each head's output by itself
    spec: RecurrentSpec = static()
    step_limits: tuple[float, float] = static(default=(0, math.inf))

    @property
    def is_delta(self) -> bool:
        return self.strengths is not None

    @property
    def starts(self) -> Starts:
        keys = self.spec.key_heads * self.spec.key_dim
        values = self.spec.heads * self.spec.value_dim
        return Starts(0, keys, 2 * keys) if self.is_delta else Starts(values + keys, values, 0)


class RowSlots(Struct):
    """Where each row of a pass keeps its state, and how many tokens it has. With no prefix it starts from zeros."""

    slots: Int[Array, " B"]
    prefix: Int[Array, " B"]
    live: Int[Array, " B"]
