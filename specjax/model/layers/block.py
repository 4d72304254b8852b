"""A layer of a transformer: attention or a recurrent mixer, then an MLP, each added to the residual stream."""

import abc
from collections.abc import Callable
from typing import Any, cast

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache, CacheSpec, LayerSpec
from specjax.kernels.invariant import stored
from specjax.kernels.matmul.link import Link
from specjax.kernels.recurrent.tokens import RecurrentSpec
from specjax.model.layers.attention import Attention
from specjax.model.layers.experts import feed_forward
from specjax.model.layers.mlp import MLP, FeedForward
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.recurrent import Mixer
from specjax.model.layers.rope import Rotation

type Hidden = Float[Array, "B Q H"]
type Chains = tuple[tuple[Link, ...], ...]
type Mix = Callable[[Hidden, Rotation, Any, int], tuple[Hidden, Any]]  # takes and gives the cache, as a layer does


class Layer(nnx.Module, abc.ABC):
    def cache_spec(self, dtype: DTypeLike) -> LayerSpec:
        """What it keeps between passes, if anything. `dtype` is that of keys and values."""
        return None

    def chains(self) -> Chains | None:
        """Its matmuls as data, if it is no more than they and its `mixes`. The first is alone. See `chained.py`."""
        return None

    def mixes(self) -> tuple[Mix, ...]:
        """What lies between each of its chains and the next."""
        return ()

    @abc.abstractmethod
    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]: ...


class Block(Layer):
    def __init__(self, norm: RMSNorm | None, attention: Attention, mlp: FeedForward) -> None:
        self.norm = norm
        self.attention = attention
        self.mlp = mlp

    def cache_spec(self, dtype: DTypeLike) -> CacheSpec:
        return self.attention.cache_spec(dtype)

    def chains(self) -> Chains | None:
        if type(self).__call__ is not Block.__call__:
            return None
        return chains_around(self.norm, self.attention, self.mlp)

    def mixes(self) -> tuple[Mix, ...]:
        return (jax.named_call(self.attention.mix, name="attention"),)

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        with jax.named_scope("attention"):
            x, cache = self.attention(x, rotation, cache, layer, norm=self.norm, residual=x)
        with jax.named_scope("mlp"):
            return feed_forward(self.mlp, x, cache, residual=x), cache


def chains_around(norm: RMSNorm | None, attention: Attention, mlp: FeedForward) -> Chains | None:
    """Those of attention and then an MLP, unless a subclass computes something else."""
    if type(attention).__call__ is not Attention.__call__ or type(mlp) is not MLP:
        return None
    return if_whole(
        (attention.qkv.link(norm),),
        (attention.out.link(residual=True), mlp.gate_up.link(mlp.norm), mlp.down.link(residual=True)),
    )


def if_whole(*chains: tuple[Link | None, ...]) -> Chains | None:
    return None if any(link is None for links in chains for link in links) else cast(Chains, chains)


class SandwichBlock(Block):
    """Each half has a norm after it as well."""

    def __init__(
        self, norm: RMSNorm, attention: Attention, after_attention: RMSNorm, mlp: FeedForward, after_mlp: RMSNorm
    ) -> None:
        super().__init__(norm, attention, mlp)
        self.after_attention = after_attention
        self.after_mlp = after_mlp

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        with jax.named_scope("attention"):
            update, cache = self.attention(x, rotation, cache, layer, norm=self.norm)
            x = stored(x + self.after_attention(update))
        with jax.named_scope("mlp"):
            return stored(x + self.after_mlp(feed_forward(self.mlp, x, cache))), cache


class RecurrentBlock(Layer):
    def __init__(self, norm: RMSNorm, mixer: Mixer, mlp: FeedForward | None = None) -> None:
        self.norm = norm
        self.mixer = mixer
        self.mlp = mlp

    def cache_spec(self, dtype: DTypeLike) -> RecurrentSpec:
        return self.mixer.cache_spec()

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        with jax.named_scope("recurrent"):
            x, cache = self.mixer(x, cache, norm=self.norm, residual=x)
        with jax.named_scope("mlp"):
            return x if self.mlp is None else feed_forward(self.mlp, x, cache, residual=x), cache
