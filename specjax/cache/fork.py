"""Rows that go on from other rows. Full pages are shared, and what is still being written is inherited or copied."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.cache.recurrent import StatePool
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct


class Fork(Struct):
    """A parent's first child inherits its last page and its state. Each further child copies them to a childless row's.

    So a fork takes no new room. The n-th child that copies is paired with the n-th childless row, which must be as
    long: a run of equally long rows has to find its parents within itself.
    """

    parents: Int[Array, " B"]
    donors: Int[Array, " B"]  # whose last page and state each row takes over

    @classmethod
    def of(cls, parents: Int[Array, " B"]) -> Self:
        row = jnp.arange(len(parents))
        copies = jnp.any((parents == parents[:, None]) & (row < row[:, None]), axis=1)
        childless = jnp.all(parents != row[:, None], axis=1)
        paired = jnp.argmax(_numbered(childless) == _numbered(copies)[:, None], axis=1)
        return cls(parents, jnp.where(copies, paired, parents))

    def table(self, table: Int[Array, "B P"], full: Int[Array, " B"]) -> Int[Array, "B P"]:
        """For rows with this many full pages."""
        return jnp.where(jnp.arange(table.shape[1]) < full[:, None], table[self.parents], table[self.donors])

    def pool(self, pool: Pool, table: Int[Array, "B P"], cached: Int[Array, " B"]) -> Pool:
        """`table` is the one from before the fork."""
        column, filled = jnp.divmod(cached, pool.page_size)
        starts = pool.page_size * jnp.take_along_axis(table, column[:, None], axis=1, mode="clip")[:, 0]
        offsets = jnp.arange(pool.page_size)[None]
        count, sources, destinations = self._copies(starts, filled > 0)

        def copy(number: Int[Array, ""], pool: Pool) -> Pool:
            return pool.fill(destinations[number] + offsets, pool.read(sources[number] + offsets))

        return lax.fori_loop(0, count, copy, pool)

    def states(self, states: StatePool, slots: Int[Array, " B"]) -> StatePool:
        count, sources, destinations = self._copies(slots, True)
        return lax.fori_loop(0, count, lambda number, pool: pool.copy(sources[number], destinations[number]), states)

    def _copies(
        self, places: Int[Array, " B"], wanted: Bool[Array, " B"] | bool
    ) -> tuple[Int[Array, ""], Int[Array, " B"], Int[Array, " B"]]:
        """How many there are to make, and from which of the rows' places to which."""
        copies = (self.donors != self.parents) & wanted
        rows = jnp.argmax(_numbered(copies) == jnp.arange(len(copies))[:, None], axis=1)
        return copies.sum(), places[self.parents[rows]], places[self.donors[rows]]


def _numbered(chosen: Bool[Array, " B"]) -> Int[Array, " B"]:
    """0, 1, 2... for the chosen entries, and -1 for the others."""
    return jnp.where(chosen, jnp.sum(jnp.tri(len(chosen), k=-1, dtype=bool) & chosen, axis=1), -1)
