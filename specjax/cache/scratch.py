"""A cache that lasts for one layer. A whole sequence passes at once, through the kernels that decoding uses."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.cache.layout import CacheLayout
from specjax.cache.none import WholeSequence
from specjax.cache.paged import KVCache
from specjax.cache.spec import CacheSpec, LayerSpec
from specjax.kernels.choice import Backend
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.pytree import static


class ScratchCache(WholeSequence):
    specs: tuple[LayerSpec, ...] = static()
    backend: Backend = static()
    spec: LayerSpec = static(default=None)  # of the next layer

    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        return self.replace(spec=self.specs[layer])

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B T H D"], Self]:
        assert isinstance(self.spec, CacheSpec)
        batch, length = heads.fused.shape[:2]
        width = pages_for(length, PAGE_SIZE)
        layout = CacheLayout.whole([self.spec])
        table = 1 + jnp.arange(batch * width).reshape(batch, width)
        empty = KVCache(layout.create_pools([1 + table.size], PAGE_SIZE), (table,), layout)
        live = jnp.full(batch, length)
        cache = empty.extend(self.backend, prefix=jnp.zeros(batch, int), live=live, mask=length, ahead=self.ahead)
        return cache.for_layer(0, self.spec.window, self.spec.sinks).attend(0, heads)[0], self
