"""The layers of the first transformers, which encoders and their decoders still have: LayerNorm, and a plain MLP."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.errors import CheckpointError
from specjax.kernels.activations import activate
from specjax.kernels.choice import Backend, choose_kernel, dtype_objection
from specjax.kernels.invariant import is_half, mean, mean_square, settled, stored
from specjax.kernels.norm import Norm
from specjax.model.layers.linear import Linear, Part, Split
from specjax.model.layers.norm import RMSNorm

type PlainActivation = Literal["gelu", "gelu_tanh", "relu"]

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


def activated(name: PlainActivation, x: Float[Array, "..."]) -> Float[Array, "..."]:
    if name == "relu":
        return jax.nn.relu(x)
    wide = x.astype(jnp.float32)
    return stored((jax.nn.gelu(wide, approximate=False) if name == "gelu" else activate(name, wide)).astype(x.dtype))


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.ones(width, dtype))
        self.bias = nnx.Param(jnp.zeros(width, dtype))
        self.eps = eps

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        wide = stored(x).astype(jnp.float32)
        if not is_half(x.dtype):
            centred = wide - wide.mean(axis=-1, keepdims=True)
            unit = centred * lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
            return unit * self.weight[...] + self.bias[...]
        centred = wide - mean(wide)
        unit = settled(centred * lax.rsqrt(mean_square(centred) + self.eps))
        return stored((settled(unit * self.weight[...]) + self.bias[...]).astype(x.dtype))


def normalized(norm: LayerNorm | RMSNorm, x: Float[Array, "... H"], backend: Backend) -> Float[Array, "... H"]:
    """In 16 bits XLA takes five launches for a LayerNorm, so a GPU has a kernel for it."""
    width = x.shape[-1]
    objection = dtype_objection(x.dtype) or (f"it needs a multiple of 64 inputs, not {width}" if width % 64 else None)
    if isinstance(norm, RMSNorm) or choose_kernel(backend, objection, has_sm80=True).backend == "xla":
        return norm(x)

    from specjax.kernels.sm80.norm import normalize  # Pallas takes a second to import

    return normalize(x.reshape(-1, width), Norm(norm.weight[...], norm.eps), norm.bias[...]).reshape(x.shape)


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
        inner = inner if self.activation is None else activated(self.activation, inner)
        return self.down(inner, backend, residual=normed if self.post_norm else x)
