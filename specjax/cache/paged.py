"""The target's keys and values: a pool for each group of layers, each reached through its page table."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.cache.layout import CacheLayout
from specjax.kernels.choice import Backend
from specjax.paged_attention.attention import PagedCache, ReadOnlyCache
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.masks import Order
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct, static


class GroupedCache(Struct):
    """What one forward pass is given. It hands each layer to the cache of that layer's group."""

    groups: tuple[PagedCache | ReadOnlyCache, ...]
    layout: CacheLayout = static()
    group: int = static(default=0)  # of the next layer
    index: Int[Array, ""] | int = 0  # of that layer in its group; a leaf, so that a group's layers share one trace

    @property
    def backend(self) -> Backend:
        return self.groups[0].backend

    @property
    def pools(self) -> tuple[Pool, ...]:
        return tuple(cache.pool for cache in self.groups)

    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        group, index = self.layout.find(layer)
        chosen = self.replace(group=group, index=index)
        return chosen._with(self.groups[group].for_layer(index, window, sinks))

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        mixed, cache = self.groups[self.group].attend(self.index, heads)
        return mixed, self._with(cache.replace(near=None))

    def _with(self, cache: PagedCache | ReadOnlyCache) -> Self:
        return self.replace(groups=(*self.groups[: self.group], cache, *self.groups[self.group + 1 :]))


class KVCache(Struct):
    pools: tuple[Pool, ...]
    tables: tuple[Int[Array, "B P"], ...]
    layout: CacheLayout = static()

    def extend(
        self,
        backend: Backend,
        *,
        prefix: Int[Array, " B"],
        live: Int[Array, " B"],
        mask: UInt32[Array, "B Q W"] | int,
        lineage: Int[Array, "B Q depth+1"] | None = None,
    ) -> GroupedCache:
        """For a pass that writes new entries; see `PagedCache.extend`. A tree that branches gives its `lineage`."""
        groups = []
        for pool, table in self._each():
            cache = PagedCache.extend(pool, table, backend, prefix=prefix, live=live, mask=mask)
            start = cache.view.prefix
            order = Order.causal(start, cache.addresses.shape[1]) if lineage is None else Order.of_tree(start, lineage)
            groups.append(cache.replace(view=cache.view.replace(order=order)))
        return GroupedCache(tuple(groups), self.layout)

    def revisit(
        self, backend: Backend, *, prefix: Int[Array, " B"], live: Int[Array, " B"], width: int
    ) -> GroupedCache:
        """For a second pass over entries that are cached already."""
        writing = self.extend(backend, prefix=prefix, live=live, mask=width)
        return writing.replace(groups=tuple(ReadOnlyCache(each.pool, each.view, backend) for each in writing.groups))

    def move(self, sources: Int[Array, "B Q"], destinations: Int[Array, "B Q"], live: Bool[Array, "B Q"]) -> Self:
        """Copy entries from some of each row's slots to others."""
        pools = []
        for pool, table in self._each():
            old = pool.locate(table, sources, live)
            new = pool.locate(table, destinations, live)
            pools.append(pool.fill(new, pool.read(old)))
        return self.replace(pools=tuple(pools))

    def read(self, slots: Int[Array, "B Q"], live: Bool[Array, "B Q"]) -> Float[Array, "layers B Q 2 Hkv D"]:
        """In the order of the model's layers, which must all have the same heads."""
        parts = [pool.read(pool.locate(table, slots, live)) for pool, table in self._each()]
        if len(parts) == 1:
            return parts[0]
        layers = np.concatenate([group.layers for group in self.layout.groups])
        return jnp.concatenate(parts)[np.argsort(layers)]

    def _each(self) -> list[tuple[Pool, Int[Array, "B P"]]]:
        return [(pool, self.tables[group.table]) for pool, group in zip(self.pools, self.layout.groups, strict=True)]
