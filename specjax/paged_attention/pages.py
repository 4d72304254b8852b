"""Which pages each row holds. The table and its allocator are device arrays, so the decode loop can grow a row."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.pytree import Struct, static

PAGE_SIZE = 64

# Never handed out. Stopped rows and dead nodes write here, and no result depends on what it holds.
SPARE_PAGE = 0


def pages_for[T: (int, Array)](slots: T, page_size: int) -> T:
    return (slots + page_size - 1) // page_size


class Allocator(Struct):
    """Reference counts are the record of who owns a page. `free` is derived from them, to make taking one cheap."""

    references: Int[Array, " pages"]
    free: Int[Array, " pages"]  # a stack: the first `available` entries are the pages with no reference
    available: Int[Array, ""]

    @classmethod
    def create(cls, num_pages: int) -> Self:
        return cls._from_references(jnp.zeros(num_pages, jnp.int32))

    @classmethod
    def _from_references(cls, references: Int[Array, " pages"]) -> Self:
        references = references.at[SPARE_PAGE].set(1)
        [free] = jnp.nonzero(references == 0, size=len(references), fill_value=SPARE_PAGE)
        return cls(references, free.astype(jnp.int32), jnp.sum(references == 0, dtype=jnp.int32))

    def retain(self, pages: Int[Array, "..."]) -> Self:
        """Add a reference for each entry of `pages`. Pad with `SPARE_PAGE`."""
        return self._from_references(self.references.at[pages].add(1))

    def release(self, pages: Int[Array, "..."]) -> Self:
        """Drop a reference for each entry of `pages`. Pad with `SPARE_PAGE`."""
        return self._from_references(self.references.at[pages].add(-1))


class PageTable(Struct):
    """Slot s of row b lives in page `table[b, s // page_size]`, in the target's pool and in the drafter's alike."""

    table: Int[Array, "B P"]  # SPARE_PAGE past the pages that a row holds, and where a window has freed some
    allocator: Allocator
    page_size: int = static()

    @classmethod
    def create(cls, batch: int, max_slots: int, num_pages: int, page_size: int = PAGE_SIZE) -> Self:
        table = jnp.full((batch, pages_for(max_slots, page_size)), SPARE_PAGE, jnp.int32)
        return cls(table, Allocator.create(num_pages), page_size)

    @property
    def num_pages(self) -> int:
        return len(self.allocator.references)

    def columns_reached(self) -> Int[Array, " B"]:
        """One past the last column in which each row holds a page."""
        return jnp.max((self.table != SPARE_PAGE) * jnp.arange(1, self.table.shape[1] + 1), axis=1)

    def reserve(self, slots: Int[Array, " B"], priorities: Int[Array, " B"]) -> tuple[Self, Bool[Array, " B"]]:
        """Grow each row to hold `slots` slots, and say which rows now do. A row gets all that it lacks or nothing.

        Rows are served in order of `priorities`, lowest first, and none overtakes a row that has to wait.
        """
        allocator, (batch, width) = self.allocator, self.table.shape
        held = self.columns_reached()
        wanted = pages_for(slots, self.page_size)
        lacking = jnp.where(wanted <= width, jnp.maximum(wanted - held, 0), 0)

        row = jnp.arange(batch)
        earlier = jnp.where(priorities == priorities[:, None], row < row[:, None], priorities < priorities[:, None])
        ahead = jnp.sum(earlier * lacking, axis=1)
        granted = jnp.where(ahead + lacking <= allocator.available, lacking, 0)

        nth = jnp.arange(width) - held[:, None]
        fresh = (nth >= 0) & (nth < granted[:, None])
        popped = allocator.free[jnp.where(fresh, allocator.available - 1 - ahead[:, None] - nth, 0)]
        references = allocator.references.at[jnp.where(fresh, popped, self.num_pages)].set(1, mode="drop")
        allocator = allocator.replace(references=references, available=allocator.available - granted.sum())
        return self.replace(table=jnp.where(fresh, popped, self.table), allocator=allocator), held + granted >= wanted

    def release(self, chosen: Bool[Array, " B"] | Bool[Array, "B P"]) -> Self:
        """Empty the chosen rows, or entries. A page is free again once its last holder has let go."""
        chosen = chosen.reshape(len(self.table), -1)
        allocator = self.allocator.release(jnp.where(chosen, self.table, SPARE_PAGE))
        return self.replace(table=jnp.where(chosen, SPARE_PAGE, self.table), allocator=allocator)

    def rearranged(self, table: Int[Array, "B P"]) -> Self:
        """With pages that its rows hold already. To be cheap, it leaves those that it drops for `release` to free."""
        references = self.allocator.references.at[table].add(1).at[self.table].add(-1).at[SPARE_PAGE].set(1)
        return self.replace(table=table, allocator=self.allocator.replace(references=references))

    def share(self, pages: Int[Array, "B P"]) -> Self:
        """Give empty rows a share in pages that are full and committed. All other entries are `SPARE_PAGE`."""
        return self.replace(
            table=jnp.where(pages == SPARE_PAGE, self.table, pages), allocator=self.allocator.retain(pages)
        )
