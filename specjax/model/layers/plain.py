"""The layers of the first transformers, which encoders and their decoders still have: LayerNorm, and a plain MLP."""

import dataclasses

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.errors import CheckpointError
from specjax.kernels.activations import PlainActivation
from specjax.kernels.alone import activated
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.link import Link
from specjax.model.layers.linear import Linear, Part, Split
from specjax.model.layers.norm import LayerNorm, RMSNorm, normalized

_ACTIVATIONS: dict[str, PlainActivation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def activation_named(name: object) -> PlainActivation:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise CheckpointError(f"the activation {name!r:.40} in config.json is not supported, only {known}")
    return _ACTIVATIONS[name]


def link_after(norm: LayerNorm | RMSNorm, linear: Linear, activation: PlainActivation | None = None) -> Link | None:
    """None for an RMS norm, which a chain would round otherwise than `normalized` does."""
    link = linear.link()
    if link is None or isinstance(norm, RMSNorm):
        return None
    return link.replace(layer_norm=norm.for_kernel(), activation=activation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainConfig:
    """What the layers of one stack have in common."""

    width: int
    heads: int
    head_dim: int
    mlp_width: int
    num_layers: int
    eps: float
    activation: PlainActivation
    gated: bool = False  # by "gelu_tanh"
    biases: bool = True  # without them, the norms are RMS norms
    post_norm: bool = False  # whether the residual stream itself is normed, and not only what a sublayer reads
    scale: float | None = None  # of the attention scores; None is 1 / sqrt(head_dim)

    def __post_init__(self) -> None:
        if not self.head_dim:
            raise CheckpointError(f"config.json has {self.heads} heads for a width of {self.width}")

    def create_norm(self, dtype: DTypeLike) -> LayerNorm | RMSNorm:
        return (LayerNorm if self.biases else RMSNorm)(self.width, self.eps, dtype)


class PlainMLP(nnx.Module):
    def __init__(self, config: PlainConfig, dtype: DTypeLike, rngs: nnx.Rngs, *, split: bool) -> None:
        """Unless it is `split`, every device has all of it."""
        part = Part("MLP channels", config.mlp_width)
        splits: tuple[Split, Split] = ("column", "row") if split else ("replicated", "replicated")
        self.activation = None if config.gated else config.activation
        self.post_norm = config.post_norm
        self.norm = config.create_norm(dtype)
        self.up = Linear(
            config.width,
            [part] * (1 + config.gated),
            dtype,
            rngs,
            split=splits[0],
            bias=config.biases,
            gate="gelu_tanh" if config.gated else None,
        )
        self.down = Linear(part.size, config.width, dtype, rngs, split=splits[1], bias=config.biases)

    def __call__(self, x: Float[Array, "B Q H"], backend: Backend) -> Float[Array, "B Q H"]:
        normed = normalized(self.norm, x, backend)
        inner = self.up(normed, backend)
        inner = inner if self.activation is None else activated(self.activation, inner, backend)
        return self.down(inner, backend, residual=normed if self.post_norm else x)

    def links(self) -> tuple[Link | None, Link | None]:
        """Unless it is `post_norm`."""
        return link_after(self.norm, self.up, self.activation), self.down.link(residual=True)
