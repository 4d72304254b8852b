"""The gated feed-forward network."""

from typing import Protocol

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.choice import Backend
from specjax.model.config import ModelConfig
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.norm import RMSNorm


class FeedForward(Protocol):
    """The half of a layer that takes each token alone. It has the norm that comes before it."""

    norm: RMSNorm

    def __call__(
        self, x: Float[Array, "B Q H"], backend: Backend, *, residual: Float[Array, "B Q H"] | None = None
    ) -> Float[Array, "B Q H"]: ...


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs, *, bias: bool = False) -> None:
        width = config.hidden_size
        half = Part("MLP channels", config.intermediate_size)
        self.norm = config.create_norm(dtype)
        self.gate_up = Linear(width, (half, half), dtype, rngs, split="column", bias=bias, gate=config.activation)
        self.down = Linear(half.size, width, dtype, rngs, split="row", bias=bias)

    def __call__(
        self, x: Float[Array, "B Q H"], backend: Backend, *, residual: Float[Array, "B Q H"] | None = None
    ) -> Float[Array, "B Q H"]:
        return self.down(self.gate_up(x, backend, norm=self.norm), backend, residual=residual)
