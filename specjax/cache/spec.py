"""What a layer declares that it keeps, and what it expects of the cache that keeps it."""

import dataclasses
from typing import Protocol, Self

import numpy as np
from jaxtyping import Array, Float

from specjax.kernels.choice import Backend
from specjax.paged_attention.heads import Heads


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The keys and values of one attention layer, on one device."""

    kv_heads: int
    head_dim: int
    dtype: np.dtype
    window: int | None = None  # how many of the latest tokens the layer sees; None is all
    sinks: int = 0  # the first tokens, which a layer with a window sees as well


class Cache(Protocol):
    """Where a forward pass keeps its keys and values, and how it attends to them."""

    @property
    def backend(self) -> Backend: ...

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]: ...


class ModelCache(Cache, Protocol):
    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        """Made ready for this layer. Unlike in `attend`, its number is never traced here."""
