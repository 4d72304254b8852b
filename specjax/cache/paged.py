"""The target's cache: a pool for each group of layers, each reached through its page table, and recurrent state."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.cache.fork import Fork
from specjax.cache.layout import CacheLayout
from specjax.cache.recurrent import RecurrentPass, StatePool
from specjax.kernels.choice import Backend
from specjax.kernels.recurrent.tokens import RowSlots, Tokens
from specjax.paged_attention.attention import PagedCache, ReadOnlyCache
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.masks import Order, pack
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct, static


class GroupedCache(Struct):
    """What one forward pass is given. It hands each layer to the cache of that layer's group."""

    groups: tuple[PagedCache | ReadOnlyCache, ...]
    recurrent: RecurrentPass | None
    layout: CacheLayout = static()
    backend: Backend = static()
    group: int = static(default=0)  # of the next layer
    index: Int[Array, ""] | int = 0  # of that layer in its group; a leaf, so that a group's layers share one trace
    live: Int[Array, " B"] | None = None  # of each row's tokens, if the others are to be zeros

    @property
    def pools(self) -> tuple[Pool, ...]:
        return tuple(cache.pool for cache in self.groups)

    @property
    def states(self) -> StatePool | None:
        return None if self.recurrent is None else self.recurrent.pool

    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        if self.layout.recurrent and layer in self.layout.recurrent.layers:
            return self.replace(group=0, index=self.layout.stages.index(layer, self.layout.recurrent.layers))
        group, index = self.layout.find(layer)
        chosen = self.replace(group=group, index=index)
        return chosen._with(self.groups[group].for_layer(index, window, sinks))

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        mixed, cache = self.groups[self.group].attend(self.index, heads)
        return self.muted(mixed), self._with(cache.replace(near=None))

    def muted(self, x: Float[Array, "B Q ..."]) -> Float[Array, "B Q ..."]:
        """With zeros for padding and dead nodes. They stay zeros through a layer, and a CPU's matmuls skip those."""
        if self.live is None:
            return x
        is_live = jnp.arange(x.shape[1]) < self.live[:, None]
        return jnp.where(jnp.expand_dims(is_live, range(2, x.ndim)), x, 0)

    def attend_again(self, heads: Heads) -> Float[Array, "B Q H D"]:
        """Other queries on a layer that this pass has written already."""
        own = self.groups[self.group]
        return ReadOnlyCache(own.pool, own.view, self.backend, near=own.near).attend(self.index, heads)[0]

    def recur(self, tokens: Tokens) -> tuple[Float[Array, "B Q H V"], Self]:
        assert self.recurrent is not None
        outputs, recurrent = self.recurrent.recur(self.index, tokens)
        return outputs, self.replace(recurrent=recurrent)

    def tentative(self, size: int, lineage: Int[Array, "B Q depth+1"] | None) -> Self:
        """For drafts. Pages need nothing more, as a rejected slot is written again, but a state cannot go back."""
        return self.replace(recurrent=self.recurrent and self.recurrent.tentative(size, lineage))

    def _with(self, cache: PagedCache | ReadOnlyCache) -> Self:
        return self.replace(groups=(*self.groups[: self.group], cache, *self.groups[self.group + 1 :]))


class KVCache(Struct):
    pools: tuple[Pool, ...]
    tables: tuple[Int[Array, "B P"], ...]
    layout: CacheLayout = static()
    states: StatePool | None = None
    slots: Int[Array, " B"] | None = None  # each row's in `states`

    def extend(
        self,
        backend: Backend,
        *,
        prefix: Int[Array, " B"],
        live: Int[Array, " B"],
        mask: UInt32[Array, "B Q W"] | int,
        lineage: Int[Array, "B Q depth+1"] | None = None,
        ahead: Int[Array, "B Q"] | None = None,
    ) -> GroupedCache:
        """For a pass that writes new entries; see `PagedCache.extend`. A tree that branches gives its `lineage`.

        In place of a causal mask, each query of a chunk may see this many slots `ahead`, within the chunk.
        """
        if ahead is not None:
            index = jnp.arange(ahead.shape[1])
            mask = pack(index <= (index + ahead)[..., None])
        groups = []
        for pool, table in self._each():
            cache = PagedCache.extend(pool, table, backend, prefix=prefix, live=live, mask=mask)
            start = cache.view.prefix
            order = Order.causal(start, cache.addresses.shape[1]) if lineage is None else Order.of_tree(start, lineage)
            if ahead is not None:  # its sums are then in the order of the last token that it sees
                order = order.replace(positions=order.positions + ahead)
            groups.append(cache.replace(view=cache.view.replace(order=order, ahead=ahead)))
        recurrent = None
        if self.states is not None and self.slots is not None and self.layout.recurrent is not None:
            recurrent = RecurrentPass(
                self.states, RowSlots(self.slots, prefix, live), self.layout.recurrent.spec, backend
            )
        width = mask if isinstance(mask, int) else mask.shape[1]
        mutes = backend == "native" and len(prefix) * width > 1
        return GroupedCache(tuple(groups), recurrent, self.layout, backend, live=live if mutes else None)

    def revisit(
        self, backend: Backend, *, prefix: Int[Array, " B"], live: Int[Array, " B"], width: int
    ) -> GroupedCache:
        """For a second pass over entries that are cached already. The states must be those at `prefix`, and advance."""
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

    def fork(self, parents: Int[Array, " B"], cached: Int[Array, " B"], page_size: int) -> Self:
        """Give each row what its parent has cached; see `Fork`. The tables' allocators have to be told."""
        fork = Fork.of(parents)
        forked = self.replace(
            pools=tuple(fork.pool(pool, table, cached) for pool, table in self._each()),
            tables=tuple(fork.table(table, cached // page_size) for table in self.tables),
        )
        if self.states is None or self.slots is None:
            return forked
        return forked.replace(states=fork.states(self.states, self.slots), slots=self.slots[fork.donors])

    def read(self, slots: Int[Array, "B Q"], live: Bool[Array, "B Q"]) -> Float[Array, "layers B Q 2 Hkv D"]:
        """In the order of the model's layers, which must all have the same heads. Other stages' layers mean nothing."""
        parts = [pool.read(pool.locate(table, slots, live)) for pool, table in self._each()]
        if len(parts) == 1 and self.layout.stages.count == 1:
            return parts[0]
        starts = np.cumsum([0, *map(len, parts)])
        places = map(self.layout.find, sorted(layer for group in self.layout.groups for layer in group.layers))
        return jnp.concatenate(parts)[np.array([starts[group] + index for group, index in places])]

    def _each(self) -> list[tuple[Pool, Int[Array, "B P"]]]:
        return [(pool, self.tables[group.table]) for pool, group in zip(self.pools, self.layout.groups, strict=True)]
