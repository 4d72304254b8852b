"""DFlash2's layer, which mixes each slot of a block with those before it, on both sides of attention and of the MLP."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache
from specjax.kernels.choice import Backend
from specjax.model.layers.block import Block, Hidden
from specjax.model.layers.linear import Linear
from specjax.model.layers.mlp import MLP
from specjax.model.layers.rope import Rotation

type Kernel = Float[Array, "B Q taps H"]


@dataclasses.dataclass(frozen=True)
class ConvolutionConfig:
    taps: int
    group_size: int  # how many channels share the part of a kernel that depends on the slot


class Convolution(nnx.Module):
    def __init__(self, config: ConvolutionConfig, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.base = nnx.Param(jnp.zeros((2, config.taps, width), dtype))
        self.projection = Linear(width, 2 * config.taps * width // config.group_size, dtype, rngs, split="replicated")

    def kernels(self, x: Hidden, backend: Backend) -> tuple[Kernel, Kernel]:
        """For a sublayer's input, which is `x`, and for its output."""
        _, taps, width = self.base.shape
        by_group = self.projection(x, backend).reshape(*x.shape[:-1], 2, taps, -1).astype(jnp.float32)
        both = self.base[...] + jnp.repeat(by_group, width // by_group.shape[-1], axis=-1)
        return both[:, :, 0], both[:, :, 1]


class ConvolvedBlock(Block):
    def __init__(self, plain: Block, config: ConvolutionConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(plain.norm, plain.attention, plain.mlp)
        width = plain.mlp.norm.weight.shape[0]
        self.attention_conv = Convolution(config, width, dtype, rngs)
        self.mlp_conv = Convolution(config, width, dtype, rngs)

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        """Each row of `x` is one whole block."""
        assert self.norm is not None and isinstance(self.mlp, MLP)
        backend = cache.backend
        with jax.named_scope("attention"):
            normed = self.norm(x)
            before, after = self.attention_conv.kernels(normed, backend)
            update, cache = self.attention(_convolve(normed, before), rotation, cache, layer, norm=None)
            x += _convolve(update, after)
        with jax.named_scope("mlp"):
            normed = self.mlp.norm(x)
            before, after = self.mlp_conv.kernels(normed, backend)
            update = self.mlp.down(self.mlp.gate_up(_convolve(normed, before), backend), backend)
            return x + _convolve(update, after), cache


def _convolve(x: Hidden, kernel: Kernel) -> Hidden:
    """Tap i reads the slot i places back. Before the block there are zeros, and not the context."""
    total = kernel[:, :, 0] * x
    for tap in range(1, kernel.shape[2]):
        total += kernel[:, :, tap] * jnp.pad(x, [(0, 0), (tap, 0), (0, 0)])[:, : x.shape[1]]
    return total.astype(x.dtype)
