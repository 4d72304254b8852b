"""Where a beam search keeps its keys and values. It has the whole pool to itself, so it needs no allocator.

The prompt's full pages come first, and all beams share them. Each later column of the table has one page per beam.
Beams are equally long, so they all write to the same column, each in a page of its own. A full page is never written
again, and every beam that descends from its writer shares it. In a table with a window, the columns take their pages
from a ring, so that one which has been left behind lends them to a later one.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.cache.layout import CacheLayout, Window
from specjax.cache.paged import KVCache
from specjax.paged_attention.pages import SPARE_PAGE, pages_for
from specjax.paged_attention.pool import Pool

_ENDLESS = 2**30


@dataclasses.dataclass(frozen=True)
class _Ring:
    """The first `fixed` columns have places of their own, and the others go round the next `size`."""

    fixed: int
    size: int

    @classmethod
    def of(cls, window: Window | None, ahead: int, page_size: int) -> Self:
        if window is None:
            return cls(0, _ENDLESS)
        fixed = pages_for(window.sinks, page_size)
        return cls(fixed, window.most_pages(ahead, page_size) - fixed)

    @property
    def places(self) -> int:
        return self.fixed + self.size

    def place(self, column: Int[Array, " P"]) -> Int[Array, " P"]:
        return jnp.where(column < self.fixed, column, self.fixed + (column - self.fixed) % self.size)


def pages_needed(
    width: int, prompt_length: int, max_tokens: int, page_size: int, window: Window | None, chunk: int
) -> int:
    """In one table, not counting the spare page. A beam's newest token is never in the cache."""
    shared = (prompt_length - 1) // page_size
    own = pages_for(prompt_length - 1 + max_tokens, page_size) - shared
    prompt_ring = _Ring.of(window, chunk, page_size)
    beam_ring = _Ring.of(window, 1, page_size)
    return min(shared, prompt_ring.places) + width * min(own, beam_ring.places)


def first_cache(
    pools: tuple[Pool, ...], layout: CacheLayout, width: int, prompt_length: Int[Array, ""], max_slots: int, chunk: int
) -> KVCache:
    """For a prompt that is cached `chunk` tokens at a time. Row 0 has the same pages for it at any width."""
    page_size = pools[0].page_size
    num_pages = {group.table: pool.data.shape[1] for group, pool in zip(layout.groups, pools, strict=True)}
    column = jnp.arange(pages_for(max_slots, page_size))
    shared = (prompt_length - 1) // page_size
    tables = []
    for index, window in enumerate(layout.windows):
        prompt_ring = _Ring.of(window, chunk, page_size)
        beam_ring = _Ring.of(window, 1, page_size)
        own = jnp.minimum(shared, prompt_ring.places) + beam_ring.place(column - shared) * width
        table = SPARE_PAGE + 1 + jnp.where(column < shared, prompt_ring.place(column), own + jnp.arange(width)[:, None])
        tables.append(jnp.where(table < num_pages.get(index, 0), table, SPARE_PAGE))
    return KVCache(pools, tuple(tables), layout)


@jax.named_scope("fork")
def follow_parents(cache: KVCache, parents: Int[Array, " W"], cached: Int[Array, ""]) -> KVCache:
    """Give each beam its parent's `cached` slots.

    A parent's first child inherits its partial page. Each further child copies it into that of a childless beam.
    """
    beam = jnp.arange(len(parents))
    forks = jnp.any((parents == parents[:, None]) & (beam < beam[:, None]), axis=1)
    childless = jnp.all(parents != beam[:, None], axis=1)
    fork_number = _numbered(forks)
    donors = jnp.where(forks, jnp.argmax(_numbered(childless) == fork_number[:, None], axis=1), parents)

    page_size = cache.pools[0].page_size
    column, filled = jnp.divmod(cached, page_size)
    offsets = jnp.arange(page_size)[None]

    def copy(number: Int[Array, ""], pools: tuple[Pool, ...]) -> tuple[Pool, ...]:
        copied = []
        for pool, group in zip(pools, cache.layout.groups, strict=True):
            pages = cache.tables[group.table][:, column]
            source = jnp.sum(pages[parents] * (fork_number == number))
            destination = jnp.sum(pages[donors] * (fork_number == number))
            copied.append(pool.fill(destination * page_size + offsets, pool.read(source * page_size + offsets)))
        return tuple(copied)

    pools = lax.fori_loop(0, jnp.where(filled > 0, forks.sum(), 0), copy, cache.pools)
    is_full = jnp.arange(cache.tables[0].shape[1]) < column
    tables = tuple(jnp.where(is_full, table[parents], table[donors]) for table in cache.tables)
    return cache.replace(pools=pools, tables=tables)


def _numbered(chosen: Bool[Array, " W"]) -> Int[Array, " W"]:
    """0, 1, 2... for the chosen entries, and -1 for the others."""
    return jnp.where(chosen, jnp.sum(jnp.tri(len(chosen), k=-1, dtype=bool) & chosen, axis=1), -1)
