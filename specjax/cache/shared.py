"""Handing one layer's keys and values to the later layers that have none of their own."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.cache.paged import GroupedCache
from specjax.cache.spec import Cache
from specjax.kernels.choice import Backend
from specjax.paged_attention.heads import Heads
from specjax.pytree import Struct


class SharingCache[C: Cache](Struct):
    """Goes around the cache of a layer that is a source, and of each layer that reads it."""

    cache: C  # made ready for the source
    entries: Float[Array, "B Q 2*Hkv D"] | None  # the source's keys and values in this pass, once it has run

    @property
    def backend(self) -> Backend:
        return self.cache.backend

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        heads = heads.normed()
        if self.entries is None:
            mixed, cache = self.cache.attend(layer, heads)
            return mixed, self.replace(cache=cache, entries=heads.fused[:, :, -2 * heads.kv_heads :])
        if isinstance(self.cache, GroupedCache):
            return self.cache.attend_again(heads), self
        # A cache for whole sequences has kept nothing, and this pass has all that there is to see.
        fused = jnp.concatenate([heads.fused, self.entries], axis=2)
        return self.cache.attend(layer, heads.replace(fused=fused, kv_heads=self.entries.shape[2] // 2))[0], self
