"""What describes a layer's experts and its router, to XLA and to the kernels alike."""

import dataclasses
from typing import Literal, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.kernels.matmul.quantized import Weight
from specjax.pytree import Struct, static

# Where the first matmul has a channel's outputs: it has one, or one in each half, or two side by side.
type Pairing = Literal["single", "halves", "neighbours"]


class ExpertActivation(Protocol):
    """What lies between an expert's two matmuls. It must be a frozen dataclass, and lower in Mosaic GPU."""

    @property
    def pairing(self) -> Pairing: ...

    def __call__(self, *outputs: Float[Array, "... width"]) -> Float[Array, "... width"]:
        """In float32, and of each channel by itself."""


def by_channel(pairing: Pairing, x: Float[Array, "... N"]) -> list[Float[Array, "... width"]]:
    """The arguments of an `ExpertActivation`."""
    if pairing == "neighbours":
        return [x[..., 0::2], x[..., 1::2]]
    return jnp.split(x, 2, axis=-1) if pairing == "halves" else [x]


class Projection(Struct):
    """One of the two matmuls. It has the rows of one expert after those of another."""

    weight: Weight
    bias: Float[Array, " E*N"] | None
    experts: int = static()

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // self.experts


@dataclasses.dataclass(frozen=True)
class RoutingRule:
    """A token takes its `top_k` best experts, and weighs each by its score."""

    top_k: int
    scores: Literal["softmax", "sigmoid"]
    normalize: bool  # whether the scores are divided by their sum over the chosen experts
    logit_scale: float = 1.0
    weight_scale: float = 1.0
