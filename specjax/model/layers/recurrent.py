"""Layers that keep a state of a fixed size in place of keys and values: the gated delta net and Mamba-2."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache, RecurrentCache
from specjax.errors import ConfigError
from specjax.kernels.choice import Backend
from specjax.kernels.recurrent.gated_norm import gated_norm
from specjax.kernels.recurrent.tokens import Columns, GatedNorm, RecurrentSpec, Tokens
from specjax.model.layers.linear import Linear, Part, apply_each
from specjax.model.layers.norm import RMSNorm
from specjax.model.parallel.mesh import AXIS

type Hidden = Float[Array, "B Q H"]
type Mixed = Float[Array, "B Q N"]


@dataclasses.dataclass(frozen=True)
class RecurrentSizes:
    """Of the whole layer. In Mamba-2's words the key heads are groups, and a key has the state's size."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ConfigError(f"{self.heads} recurrent heads do not divide among {self.key_heads} key heads or groups")

    @property
    def keys(self) -> Part:
        return Part("recurrent key heads", self.key_heads, self.key_dim, shareable=True)

    @property
    def values(self) -> Part:
        return Part("recurrent heads", self.heads, self.value_dim)

    @property
    def scalars(self) -> Part:
        """One number for each head."""
        return Part("recurrent heads", self.heads)


class Convolution(nnx.Module):
    """Its weights. Each channel is mixed with its own values at the tokens just before."""

    def __init__(self, parts: Sequence[Part], kernel_size: int, dtype: DTypeLike, *, bias: bool) -> None:
        channels = sum(part.size for part in parts)
        self.parts = tuple(parts)
        self.weight = nnx.Param(jnp.full((channels, 1, kernel_size), 1 / kernel_size, dtype))
        self.bias = nnx.Param(jnp.zeros(channels, dtype)) if bias else None


class Mixer(nnx.Module, abc.ABC):
    """Its small weights are whole on every device, which takes the entries of its own heads."""

    def __init__(
        self, width: int, sizes: RecurrentSizes, convolution: Convolution, dtype: DTypeLike, rngs: nnx.Rngs, bias: bool
    ) -> None:
        self.sizes = sizes
        self.convolution = convolution
        self.log_rates = nnx.Param(jnp.zeros(sizes.heads, dtype))  # of decay
        self.step_bias = nnx.Param(jnp.zeros(sizes.heads, dtype))
        self.out = Linear(sizes.values.size, width, dtype, rngs, split="row", bias=bias)

    @property
    def devices(self) -> int:
        return self.out.spec.devices

    def cache_spec(self) -> RecurrentSpec:
        sizes = self.sizes
        heads = _count(sizes.values, self.devices)
        key_heads = _count(sizes.keys, self.devices)
        return RecurrentSpec(heads, key_heads, sizes.key_dim, sizes.value_dim, sizes.kernel_size, self.log_rates.dtype)

    @property
    @abc.abstractmethod
    def norm_size(self) -> int:
        """How many of the recurrence's outputs are normed together."""

    @property
    @abc.abstractmethod
    def projections(self) -> Sequence[Linear]:
        """They all take the layer's input."""

    @abc.abstractmethod
    def mix[C: RecurrentCache](self, projected: Sequence[Mixed], cache: C, backend: Backend) -> tuple[Mixed, C]:
        """All that lies between the `projections` and `out`."""

    def __call__[C: Cache](
        self, x: Hidden, cache: C, *, norm: RMSNorm, residual: Hidden | None = None
    ) -> tuple[Hidden, C]:
        backend = cache.backend
        assert isinstance(cache, RecurrentCache)
        mixed, cache = self.mix(apply_each(self.projections, x, backend, norm), cache, backend)
        return self.out(mixed, backend, residual=residual), cache

    def _tokens(self, channels: Columns, step_sizes: Columns, strengths: Columns | None = None) -> Tokens:
        convolution = self.convolution
        return Tokens(
            channels,
            step_sizes,
            strengths,
            taps=_own(convolution.weight[...], convolution.parts, self.devices)[:, 0],
            bias=None if convolution.bias is None else _own(convolution.bias[...], convolution.parts, self.devices),
            log_rates=self._of_own_heads(self.log_rates),
            step_bias=self._of_own_heads(self.step_bias),
            skip=None,
            head_norm=None,
            spec=self.cache_spec(),
        )

    def _of_own_heads(self, weight: nnx.Param) -> Float[Array, " heads"]:
        return _own(weight[...], [self.sizes.scalars], self.devices)


class GatedDeltaNet(Mixer):
    """Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024. Checkpoints differ in how they project to it."""

    def __init__(self, width: int, sizes: RecurrentSizes, eps: float, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        convolution = Convolution((sizes.keys, sizes.keys, sizes.values), sizes.kernel_size, dtype, bias=False)
        super().__init__(width, sizes, convolution, dtype, rngs, bias=False)
        self.norm = RMSNorm(sizes.value_dim, eps, dtype)

    @property
    def norm_size(self) -> int:
        return self.sizes.value_dim

    @abc.abstractmethod
    def columns(self, projected: Sequence[Mixed]) -> Sequence[Columns]:
        """Queries, keys and values as one; the output's gate; and for each head a strength and a step size."""

    def mix[C: RecurrentCache](self, projected: Sequence[Mixed], cache: C, backend: Backend) -> tuple[Mixed, C]:
        channels, gate, strengths, step_sizes = self.columns(projected)
        norm = GatedNorm(gate, self.norm.weight[...], self.norm.eps, gate_first=False)
        mixed, cache = cache.recur(self._tokens(channels, step_sizes, strengths).replace(head_norm=norm))
        return _flat(mixed), cache


class Mamba2Mixer(Mixer):
    """Dao and Gu, "Transformers are SSMs", 2024. Its B is a key, its C a query, and its x a value."""

    def __init__(
        self,
        width: int,
        sizes: RecurrentSizes,
        eps: float,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        bias: bool,
        convolution_bias: bool,
        step_limits: tuple[float, float],
    ) -> None:
        convolved = sizes.values, sizes.keys, sizes.keys
        convolution = Convolution(convolved, sizes.kernel_size, dtype, bias=convolution_bias)
        super().__init__(width, sizes, convolution, dtype, rngs, bias)
        self.step_limits = step_limits
        self.into = Linear(width, (sizes.values, *convolved, sizes.scalars), dtype, rngs, split="column", bias=bias)
        self.skip = nnx.Param(jnp.ones(sizes.heads, dtype))
        self.norm = RMSNorm(sizes.values.size, eps, dtype)

    @property
    def norm_size(self) -> int:
        return self.sizes.values.size // self.sizes.key_heads

    @property
    def projections(self) -> Sequence[Linear]:
        return [self.into]

    def mix[C: RecurrentCache](self, projected: Sequence[Mixed], cache: C, backend: Backend) -> tuple[Mixed, C]:
        first, *_, last = self.into.spec.parts
        [whole] = projected
        tokens = self._tokens(Columns(whole, first.size), Columns(whole, self.into.spec.outputs - last.size))
        mixed, cache = cache.recur(tokens.replace(skip=self._of_own_heads(self.skip), step_limits=self.step_limits))
        return self._normed(_flat(mixed), Columns(whole), backend), cache

    def _normed(self, x: Float[Array, "B Q N"], gate: Columns, backend: Backend) -> Mixed:
        """Each group by itself, which may lie on several devices."""
        own = x.shape[-1]
        weight = self.norm.weight[...]
        is_spread = self.devices > self.sizes.key_heads
        if is_spread:
            x = lax.all_gather(x, AXIS, axis=2, tiled=True)
            gate = Columns(lax.all_gather(gate.first(own), AXIS, axis=2, tiled=True))
        else:
            weight = _own(weight, [self.sizes.values], self.devices)
        groups = x.reshape(*x.shape[:-1], -1, self.norm_size)
        normed = _flat(gated_norm(groups, GatedNorm(gate, weight, self.norm.eps, gate_first=True), backend))
        return lax.dynamic_slice_in_dim(normed, lax.axis_index(AXIS) * own, own, axis=2) if is_spread else normed


def _flat(x: Float[Array, "B Q heads size"]) -> Mixed:
    return x.reshape(*x.shape[:2], -1)


def _count(part: Part, devices: int) -> int:
    return -(-part.count // devices)


def _own(whole: Float[Array, "N ..."], parts: Sequence[Part], devices: int) -> Float[Array, "n ..."]:
    """The entries for the outputs that this device has of a `Linear` with these parts."""
    if devices == 1:
        return whole
    pieces = []
    for part, start in zip(parts, itertools.accumulate((part.size for part in parts), initial=0), strict=False):
        first = start + lax.axis_index(AXIS) * part.count // devices * part.unit
        pieces.append(lax.dynamic_slice_in_dim(whole, first, _count(part, devices) * part.unit))
    return jnp.concatenate(pieces)
