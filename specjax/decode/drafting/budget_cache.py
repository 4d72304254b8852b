"""A cache of fixed size for each row, however long the row grows.

Keys are stored rotated, so their order does not matter. The first `sinks` slots are never evicted, the rest of the
budget is a ring of recent tokens, and the newest token and the drafts follow the last slot in use.
"""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.cache.spec import attention_specs
from specjax.decode.drafting.drafter import Context, InPlace
from specjax.errors import DrafterError
from specjax.model.parallel.pipeline import stages_of
from specjax.model.target import Target
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.paged_attention.pool import Pool
from specjax.pytree import static

type Entries = Float[Array, "layers B Q 2 Hkv D"]


def common_heads(model: Target) -> tuple[int, int]:
    """The number and the size of the key heads in each of its layers."""
    specs = attention_specs(model.cache_specs())
    if len(specs) < model.config.num_layers:
        raise DrafterError(
            "Sparse drafting needs a model whose layers all keep keys and values, as recurrent layers do not; "
            "use a trained head or a lookup"
        )
    heads = {(spec.kv_heads, spec.head_dim) for spec in specs.values()}
    if len(heads) > 1:
        raise DrafterError("Sparse drafting needs a model whose layers all have the same heads")
    return heads.pop()


def held_layers(model: Target) -> int:
    """How many layers a device keeps entries for."""
    return stages_of(model).depth(range(model.config.num_layers))


class BudgetCache(InPlace):
    """The batch comes first, so attention sees this as a pool of one layer. Page 0 of each row and layer is spare."""

    data: Float[Array, "B layers pages 2 Hkv page_size D"]
    budget: int = static()
    sinks: int = static()

    @classmethod
    def create(cls, model: Target, batch: int, budget: int, sinks: int, scratch: int) -> Self:
        kv_heads, head_dim = common_heads(model)
        pages = 1 + pages_for(budget + scratch, PAGE_SIZE)
        shape = (batch, held_layers(model), pages, 2, kv_heads, PAGE_SIZE, head_dim)
        return cls(jnp.zeros(shape, model.dtype), budget, sinks)

    @property
    def pool(self) -> Pool:
        return Pool(self.data.reshape(1, -1, *self.data.shape[3:]))

    def with_pool(self, pool: Pool) -> Self:
        return self.replace(data=pool.data.reshape(self.data.shape))

    def widened(self, scratch: int) -> Self:
        """With room for `scratch` slots past the budget. This copies the cache if it has less."""
        lacking = 1 + pages_for(self.budget + scratch, PAGE_SIZE) - self.data.shape[2]
        return (
            self.replace(data=jnp.pad(self.data, [(0, 0)] * 2 + [(0, lacking)] + [(0, 0)] * 4)) if lacking > 0 else self
        )

    def narrowed(self, like: Self) -> Self:
        return self.replace(data=self.data[:, :, : like.data.shape[2]])

    def filled(self, length: Int[Array, "..."]) -> Int[Array, "..."]:
        """The slots in use once `length` tokens have been appended."""
        return jnp.minimum(length, self.budget)

    def slots(self, positions: Int[Array, "..."]) -> Int[Array, "..."]:
        in_ring = self.sinks + (positions - self.sinks) % (self.budget - self.sinks)
        return jnp.where(positions < self.sinks, positions, in_ring)

    def append(
        self, entries: Entries, start: Int[Array, " B"], count: Int[Array, " B"], active: Bool[Array, " B"]
    ) -> Self:
        """Take in `count` tokens from the position `start` on. The entry after them is the newest token's."""
        positions, end = start[:, None] + jnp.arange(entries.shape[2]), (start + count)[:, None]
        # A chunk may be longer than the ring, and the order of two writes to one slot is undefined.
        kept = (positions < self.sinks) | (positions >= end - (self.budget - self.sinks))
        slots = jnp.where(positions == end, self.filled(end), self.slots(positions))
        return self.write(slots, kept & (positions <= end) & active[:, None], entries)

    def read(self, slots: Int[Array, "B Q"]) -> Entries:
        entries = self.pool.read(self._addresses(slots, jnp.ones_like(slots, bool)))
        return entries.reshape(-1, *slots.shape, *entries.shape[3:])

    def write(self, slots: Int[Array, "B Q"], live: Bool[Array, "B Q"], entries: Entries) -> Self:
        return self.with_pool(self.pool.fill(self._addresses(slots, live), entries.reshape(1, -1, *entries.shape[2:])))

    def open(
        self,
        context: Context,
        pool: Pool,
        *,
        prefix: Int[Array, " B"],
        live: Int[Array, " B"] | int,
        mask: UInt32[Array, "B Q W"] | int,
        offset: Int[Array, ""] | int = 0,
    ) -> PagedCache:
        """`Context.cache` for `self.pool`, or for a later state of it."""
        live = jnp.where(context.active, live, 0)
        return _Folded.extend(pool, self._table(), context.backend, prefix=prefix, live=live, mask=mask, offset=offset)

    def _table(self) -> Int[Array, "B pages-1"]:
        """The pages of the first layer."""
        batch, layers, pages = self.data.shape[:3]
        return layers * pages * jnp.arange(batch)[:, None] + jnp.arange(1, pages)

    def _addresses(self, slots: Int[Array, "B Q"], live: Bool[Array, "B Q"]) -> Int[Array, "layers*B Q"]:
        _, layers, pages = self.data.shape[:3]
        addresses = self.pool.locate(self._table(), slots, live) + pages * PAGE_SIZE * jnp.arange(layers)[:, None, None]
        return addresses.reshape(-1, slots.shape[1])


class _Folded(PagedCache):
    """A pool of one layer, in which each of the model's layers has its pages after those of the layer before."""

    def attend(self, layer: Int[Array, ""] | int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        # With the shift opaque, all layers have the same kernels, which XLA then compiles once.
        shift = lax.optimization_barrier(jnp.int32(layer * (1 + self.view.table.shape[1])))
        view, addresses = self.view.replace(table=self.view.table + shift), self.addresses + shift * PAGE_SIZE
        mixed, cache = PagedCache(self.pool, view, addresses, self.backend).attend(0, heads)
        return mixed, self.replace(pool=cache.pool)
