"""What the loop is given, and what it carries from one round to the next."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.cache.layout import CacheLayout
from specjax.cache.paged import GroupedCache, KVCache
from specjax.cache.recurrent import StatePool
from specjax.decode.controls.grammar import FsmTable
from specjax.decode.drafting.drafter import Chunk, Context, Drafter, InPlace, Memory
from specjax.decode.drafting.shapes import check_range
from specjax.decode.observer import Observer
from specjax.decode.rows import Rows, Status
from specjax.decode.sampling.accept import Rule, SharedNoise
from specjax.decode.token_log import TokenLog
from specjax.decode.tree import MAX_DEPTH, MAX_TREE_SIZE
from specjax.errors import RequestError
from specjax.kernels.choice import Backend, choose_backend, kernels_for, refusal
from specjax.model.target import Target
from specjax.paged_attention.choice import choose_attention
from specjax.paged_attention.pages import PAGE_SIZE, PageTable, pages_for
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct, static

type _PerRow = tuple[Rows, tuple[Array, ...], Array | None, Any]

_SHARED_NOISE = SharedNoise()


class Pools(Struct):
    """The memory for keys, values and states. It holds nothing that outlives a generation, and can be used again."""

    target: tuple[Pool, ...]  # one for each group of its layout
    drafter: Pool | None
    states: StatePool | None  # of its recurrent layers
    layout: CacheLayout = static()
    num_pages: tuple[int, ...] = static()  # for each table, with its spare page
    page_size: int = static()

    @classmethod
    def create(
        cls, target: Target, drafter: Drafter, num_pages: int, page_size: int = PAGE_SIZE, slots: int = 1
    ) -> Self:
        """With one table, on which every row keeps all of its pages. A recurrent model needs a slot for each row."""
        return cls.laid_out(target, drafter, CacheLayout.whole(target.cache_specs()), (num_pages,), page_size, slots)

    @classmethod
    def laid_out(
        cls,
        target: Target,
        drafter: Drafter,
        layout: CacheLayout,
        num_pages: tuple[int, ...],
        page_size: int = PAGE_SIZE,
        slots: int = 0,
    ) -> Self:
        pools = layout.create_pools(num_pages, page_size)
        drafters = drafter.create_pool(target, num_pages[0], page_size)
        return cls(pools, drafters, layout.create_states(slots), layout, num_pages, page_size)

    def each(self) -> list[Pool]:
        return [*self.target] if self.drafter is None else [*self.target, self.drafter]

    def backend(self, requested: str, target: Target) -> Backend:
        """Whoever asks for kernels by name is told if attention cannot have it."""
        kernels = kernels_for(requested)
        objections = [
            choose_attention(kernels, pool, biased=target.config.has_distance_bias).reason for pool in self.each()
        ]
        if requested == kernels and any(objections):
            raise refusal(kernels, next(filter(None, objections)))
        return choose_backend(requested, target.dtype).backend


def slots_per_round(drafter: Drafter) -> int:
    """How far past the cached tokens a round may write: its tree, the drafter's scratch, or a whole path and one."""
    check_range("A drafter's size", drafter.size, 1, MAX_TREE_SIZE)
    check_range("A drafter's depth", drafter.depth, 0, MAX_DEPTH)
    return max(drafter.size, drafter.scratch_slots + 1, drafter.depth + 2)


def pages_per_row(drafter: Drafter, max_length: int, page_size: int = PAGE_SIZE) -> int:
    return pages_for(max_length + slots_per_round(drafter), page_size)


class Speculator(Struct):
    """Everything that stays fixed while tokens are generated. Weights are leaves, so new values never compile."""

    target: Target
    drafter: Drafter
    backend: Backend = static()
    rule: Rule = _SHARED_NOISE
    fsm_table: FsmTable | None = None  # the automata of the rows' grammars
    packed_nodes: int | None = static(default=None)  # the rows share this many each; see `drafting/packing.py`
    observer: Observer | None = static(default=None)

    @property
    def taps(self) -> tuple[int, ...]:
        """Those that a pass of the target takes. The drafter's come first."""
        return (*self.drafter.taps, *(self.observer.taps if self.observer else ()))

    def budget(self, rows: Rows) -> int | None:
        """The nodes that the target verifies in a packed round."""
        return self.packed_nodes and self.packed_nodes * len(rows.lengths)


class State(Struct):
    rows: Rows
    pages: tuple[PageTable, ...]  # one for each table of the layout
    pools: tuple[Pool, ...]  # the target's
    states: StatePool | None  # the target's too
    slots: Int[Array, " B"] | None  # each row's in `states`, which is too large for `select` and `merge` to copy
    memory: Memory
    layout: CacheLayout = static()
    token_log: TokenLog | None = None  # open only during a run of rounds, so `select` and `merge` never meet it

    @classmethod
    def create(cls, speculator: Speculator, rows: Rows, pools: Pools) -> Self:
        batch, max_length = rows.tokens.shape
        if pools.states and pools.states.slots < batch:
            raise RequestError(f"The pools hold the recurrent state of {pools.states.slots} rows, not of {batch}")
        width = max_length + slots_per_round(speculator.drafter)
        pages = tuple(PageTable.create(batch, width, count, pools.page_size) for count in pools.num_pages)
        memory = Memory(speculator.drafter.create_memory(speculator.target, batch), pools.drafter)
        slots = None if pools.states is None else jnp.arange(batch)
        return cls(rows, pages, pools.target, pools.states, slots, memory, pools.layout)

    @property
    def cache(self) -> KVCache:
        return KVCache(self.pools, tuple(pages.table for pages in self.pages), self.layout, self.states, self.slots)

    def after(self, cache: GroupedCache) -> Self:
        """With what a pass of the target wrote."""
        return self.replace(pools=cache.pools, states=cache.states)

    def all_pools(self) -> Pools:
        num_pages = tuple(pages.num_pages for pages in self.pages)
        return Pools(self.pools, self.memory.pool, self.states, self.layout, num_pages, self.pages[0].page_size)

    def context(self, speculator: Speculator, active: Bool[Array, " B"]) -> Context:
        return Context(speculator.target, self.cache, self.rows, active, speculator.backend)

    def reserve(self, which: Bool[Array, " B"], slots: Int[Array, " B"] | int) -> Self:
        """Hold `slots` slots past the cached tokens of the chosen rows. A row that cannot have them stops."""
        wanted = jnp.where(which, self.rows.cached + slots, 0)
        rows = self.rows
        tables = []
        for pages in self.pages:
            grown, granted = pages.reserve(wanted, rows.priorities)
            tables.append(grown)
            rows = rows.mark(~granted, Status.OUT_OF_PAGES)
        return self.replace(pages=tuple(tables), rows=rows)

    def remember(self, memory: Memory, active: Bool[Array, " B"]) -> Self:
        """Keep the drafter's new memory, for the active rows only."""

        def in_place(part: Any) -> bool:
            return isinstance(part, InPlace)

        def merge(new: Any, old: Any) -> Any:
            return new if in_place(new) else jnp.where(active.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        rows = jax.tree.map(merge, memory.rows, self.memory.rows, is_leaf=in_place)
        return self.replace(memory=memory.replace(rows=rows))

    def hand_over(self, memory: Memory, active: Bool[Array, " B"], chunk: Chunk) -> Self:
        """Note that the drafter has taken in `chunk`, and now has `memory`."""
        drafter_cached = jnp.where(active, chunk.start + chunk.count, self.rows.drafter_cached)
        return self.remember(memory, active).replace(rows=self.rows.replace(drafter_cached=drafter_cached))

    def select(self, indices: Int[Array, " n"]) -> Self:
        """Some of the rows as a batch of their own, with the whole of the pools."""
        return self._with_rows(jax.tree.map(lambda x: x[indices], self._per_row()))

    def merge(self, indices: Int[Array, " n"], part: Self) -> Self:
        """The inverse of `select`. The indices must differ."""
        return part._with_rows(jax.tree.map(lambda x, new: x.at[indices].set(new), self._per_row(), part._per_row()))

    def _per_row(self) -> _PerRow:
        return self.rows, self.cache.tables, self.slots, self.memory.rows

    def _with_rows(self, per_row: _PerRow) -> Self:
        rows, tables, slots, memory = per_row
        pages = tuple(old.replace(table=table) for old, table in zip(self.pages, tables, strict=True))
        return self.replace(rows=rows, pages=pages, slots=slots, memory=self.memory.replace(rows=memory))
