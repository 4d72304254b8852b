"""Telling attention which weights are read next. It leaves the memory idle, unless the context is long."""

from typing import Self

from jaxtyping import Array, Float, Shaped

from specjax.cache.spec import Cache
from specjax.kernels.choice import Backend
from specjax.paged_attention.heads import Heads
from specjax.pytree import Struct


class PrefetchingCache[C: Cache](Struct):
    cache: C
    upcoming: tuple[Shaped[Array, "_ _"], ...]

    @property
    def backend(self) -> Backend:
        return self.cache.backend

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        mixed, cache = self.cache.attend(layer, heads.replace(upcoming=self.upcoming))
        return mixed, self.replace(cache=cache)
