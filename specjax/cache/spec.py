"""What a layer declares that it keeps, and what it expects of the cache that keeps it."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, Self, runtime_checkable

import numpy as np
from jaxtyping import Array, Float

from specjax.kernels.choice import Backend
from specjax.kernels.recurrent.tokens import RecurrentSpec, Tokens
from specjax.paged_attention.heads import Heads


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The keys and values of one attention layer, on one device."""

    kv_heads: int
    head_dim: int
    dtype: np.dtype
    window: int | None = None  # how many of the latest tokens the layer sees; None is all
    sinks: int = 0  # the first tokens, which a layer with a window sees as well


@dataclasses.dataclass(frozen=True)
class SharedSpec:
    """An attention layer that keeps nothing. Its `Heads` are only queries, and see what an earlier layer's see."""

    source: int


type LayerSpec = CacheSpec | RecurrentSpec | SharedSpec | None


def attention_specs(specs: Sequence[LayerSpec]) -> dict[int, CacheSpec]:
    """Those of the layers that keep keys and values, by layer."""
    return {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, CacheSpec)}


def shared_sources(specs: Sequence[LayerSpec]) -> dict[int, int]:
    """From each layer that reads another's keys and values to that other."""
    return {layer: spec.source for layer, spec in enumerate(specs) if isinstance(spec, SharedSpec)}


def is_recurrent(specs: Sequence[LayerSpec]) -> bool:
    return any(isinstance(spec, RecurrentSpec) for spec in specs)


class Cache(Protocol):
    """Where a forward pass keeps its keys and values, and how it attends to them."""

    @property
    def backend(self) -> Backend: ...

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]: ...


class ModelCache(Cache, Protocol):
    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        """Made ready for this layer. Unlike in `attend`, its number is never traced here."""


@runtime_checkable
class RecurrentCache(Protocol):
    """What a recurrent layer expects of a `Cache`."""

    def recur(self, tokens: Tokens) -> tuple[Float[Array, "B Q H V"], Self]:
        """The convolution and the recurrence. The result is float32, unless the tokens come with a norm for it."""
