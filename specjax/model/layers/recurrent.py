"""Layers that keep a state of a fixed size in place of keys and values: the gated delta net and Mamba-2."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache, RecurrentCache, RecurrentSpec
from specjax.errors import ConfigError
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import mean_square, settled, stored
from specjax.kernels.scan import Steps
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.norm import RMSNorm
from specjax.model.parallel.mesh import AXIS

type Hidden = Float[Array, "B Q H"]
type Wide = Float[Array, "B Q heads size"]  # in float32

_LENGTH_EPS = 1e-6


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
    """Each channel is mixed with its own values at the tokens just before."""

    def __init__(self, parts: Sequence[Part], kernel_size: int, dtype: DTypeLike, *, bias: bool) -> None:
        channels = sum(part.size for part in parts)
        self.parts = tuple(parts)
        self.weight = nnx.Param(jnp.full((channels, 1, kernel_size), 1 / kernel_size, dtype))
        self.bias = nnx.Param(jnp.zeros(channels, dtype)) if bias else None

    def __call__[C: RecurrentCache](self, x: Float[Array, "B Q C"], cache: C, devices: int) -> tuple[list[Wide], C]:
        """Each of its parts, after a SiLU. A product of two 16-bit numbers is exact, however it is then added."""
        taps = _own(self.weight[...], self.parts, devices)[:, 0]
        windows, cache = cache.with_earlier(stored(x), taps.shape[1])
        mixed = sum(windows[:, :, tap].astype(jnp.float32) * taps[:, tap] for tap in range(taps.shape[1]))
        if self.bias is not None:
            mixed += _own(self.bias[...], self.parts, devices)
        ends = list(itertools.accumulate(_count(part, devices) * part.unit for part in self.parts))
        pieces = jnp.split(settled(jax.nn.silu(mixed)), ends[:-1], axis=-1)
        return [_in_heads(piece, part.unit) for piece, part in zip(pieces, self.parts, strict=True)], cache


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
        channels = heads * sizes.value_dim + 2 * key_heads * sizes.key_dim
        dtype = self.log_rates.dtype
        return RecurrentSpec(heads, key_heads, sizes.key_dim, sizes.value_dim, channels, sizes.kernel_size, dtype)

    def __call__[C: Cache](
        self, x: Hidden, cache: C, *, norm: RMSNorm, residual: Hidden | None = None
    ) -> tuple[Hidden, C]:
        backend = cache.backend
        assert isinstance(cache, RecurrentCache)
        mixed, cache = self._mix(x, norm, cache, backend)
        return self.out(stored(mixed.reshape(*x.shape[:-1], -1).astype(x.dtype)), backend, residual=residual), cache

    @abc.abstractmethod
    def _mix[C: RecurrentCache](self, x: Hidden, norm: RMSNorm, cache: C, backend: Backend) -> tuple[Wide, C]: ...

    def _step_sizes(self, raw: Float[Array, "B Q heads"]) -> Float[Array, "B Q heads"]:
        return settled(jax.nn.softplus(raw.astype(jnp.float32) + self._of_own_heads(self.step_bias)))

    def _decays(self, step_sizes: Float[Array, "B Q heads"]) -> Float[Array, "B Q heads"]:
        return jnp.exp(-settled(jnp.exp(self._of_own_heads(self.log_rates)) * step_sizes))

    def _of_own_heads(self, weight: nnx.Param) -> Float[Array, " heads"]:
        return _own(weight[...], [self.sizes.scalars], self.devices)


class GatedDeltaNet(Mixer):
    """Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024. Checkpoints differ in how they project to it."""

    def __init__(self, width: int, sizes: RecurrentSizes, eps: float, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        convolution = Convolution((sizes.keys, sizes.keys, sizes.values), sizes.kernel_size, dtype, bias=False)
        super().__init__(width, sizes, convolution, dtype, rngs, bias=False)
        self.norm = RMSNorm(sizes.value_dim, eps, dtype)

    @abc.abstractmethod
    def project(self, x: Hidden, norm: RMSNorm, backend: Backend) -> Sequence[Float[Array, "B Q _"]]:
        """Queries, keys and values as one; the output's gate; and for each head a strength and a step size."""

    def _mix[C: RecurrentCache](self, x: Hidden, norm: RMSNorm, cache: C, backend: Backend) -> tuple[Wide, C]:
        fused, gate, strengths, step_sizes = self.project(x, norm, backend)
        (queries, keys, values), cache = self.convolution(fused, cache, self.devices)
        size = self.sizes.key_dim
        steps = Steps(
            queries=settled(_unit_rms(queries, _LENGTH_EPS / size) / size),
            keys=settled(_unit_rms(keys, _LENGTH_EPS / size) / size**0.5),
            values=values,
            decays=self._decays(self._step_sizes(step_sizes)),
            strengths=settled(jax.nn.sigmoid(strengths.astype(jnp.float32))),
        )
        mixed, cache = cache.scan(steps)
        gate = settled(jax.nn.silu(gate.astype(jnp.float32))).reshape(mixed.shape)
        return settled(_unit_rms(mixed, self.norm.eps) * self.norm.scale) * gate, cache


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

    def _mix[C: RecurrentCache](self, x: Hidden, norm: RMSNorm, cache: C, backend: Backend) -> tuple[Wide, C]:
        first, *_, last = self.into.spec.parts
        ends = [first.size, self.into.spec.outputs - last.size]
        gate, fused, step_sizes = jnp.split(self.into(x, backend, norm=norm), ends, axis=-1)
        (values, keys, queries), cache = self.convolution(fused, cache, self.devices)
        step_sizes = jnp.clip(self._step_sizes(step_sizes), *self.step_limits)
        mixed, cache = cache.scan(
            Steps(queries, keys, settled(step_sizes[..., None] * values), self._decays(step_sizes))
        )
        mixed += settled(self._of_own_heads(self.skip)[:, None] * values)
        gated = settled(mixed.reshape(gate.shape) * settled(jax.nn.silu(gate.astype(jnp.float32))))
        return self._normed(gated), cache

    def _normed(self, x: Float[Array, "B Q N"]) -> Float[Array, "B Q N"]:
        """Each group by itself, which may lie on several devices."""
        sizes = self.sizes
        is_spread = self.devices > sizes.key_heads
        whole = lax.all_gather(x, AXIS, axis=2, tiled=True) if is_spread else x
        normed = _unit_rms(_in_heads(whole, sizes.values.size // sizes.key_heads), self.norm.eps).reshape(whole.shape)
        if is_spread:
            normed = lax.dynamic_slice_in_dim(normed, lax.axis_index(AXIS) * x.shape[2], x.shape[2], axis=2)
        return normed * _own(self.norm.weight[...], [sizes.values], self.devices)


def _unit_rms(x: Wide, eps: float) -> Wide:
    return settled(x * lax.rsqrt(mean_square(x) + eps))


def _in_heads(x: Float[Array, "B Q N"], size: int) -> Wide:
    return x.reshape(*x.shape[:-1], -1, size)


def _count(part: Part, devices: int) -> int:
    return -(-part.count // devices)


def _own(whole: Float[Array, "N ..."], parts: Sequence[Part], devices: int) -> Float[Array, "n ..."]:
    """In float32, the entries for the outputs that this device has of a `Linear` with these parts."""
    if devices == 1:
        return whole.astype(jnp.float32)
    pieces = []
    for part, start in zip(parts, itertools.accumulate((part.size for part in parts), initial=0), strict=False):
        first = start + lax.axis_index(AXIS) * part.count // devices * part.unit
        pieces.append(lax.dynamic_slice_in_dim(whole, first, _count(part, devices) * part.unit))
    return jnp.concatenate(pieces).astype(jnp.float32)
