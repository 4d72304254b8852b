"""Where a beam search keeps its keys and values. It has the whole pool to itself, so it needs no allocator.

The prompt's full pages come first, and all beams share them. Each later column of the table has one page per beam.
Beams are equally long, so they all write to the same column, each in a page of its own. A full page is never written
again, and every beam that descends from its writer shares it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.paged_attention.pages import SPARE_PAGE, pages_for
from specjax.paged_attention.pool import Pool


def pages_needed(width: int, prompt_length: int, max_tokens: int, page_size: int) -> int:
    """Not counting the spare page. A beam's newest token is never in the cache."""
    shared = (prompt_length - 1) // page_size
    return shared + width * (pages_for(prompt_length - 1 + max_tokens, page_size) - shared)


def first_table(pool: Pool, width: int, prompt_length: Int[Array, ""], max_slots: int) -> Int[Array, "W P"]:
    """Row 0 has the same pages for the prompt at any width."""
    column, shared = jnp.arange(pages_for(max_slots, pool.page_size)), (prompt_length - 1) // pool.page_size
    own = shared + (column - shared) * width + jnp.arange(width)[:, None]
    table = SPARE_PAGE + 1 + jnp.where(column < shared, column, own)
    return jnp.where(table < pool.data.shape[1], table, SPARE_PAGE)


@jax.named_scope("fork")
def follow_parents(
    pool: Pool, table: Int[Array, "W P"], parents: Int[Array, " W"], cached: Int[Array, ""]
) -> tuple[Pool, Int[Array, "W P"]]:
    """Give each beam its parent's `cached` slots.

    A parent's first child inherits its partial page. Each further child copies it into that of a childless beam.
    """
    beam = jnp.arange(len(parents))
    forks = jnp.any((parents == parents[:, None]) & (beam < beam[:, None]), axis=1)
    childless = jnp.all(parents != beam[:, None], axis=1)
    fork_number = _numbered(forks)
    donors = jnp.where(forks, jnp.argmax(_numbered(childless) == fork_number[:, None], axis=1), parents)

    column, filled = jnp.divmod(cached, pool.page_size)
    sources, destinations = table[parents, column], table[donors, column]
    offsets = jnp.arange(pool.page_size)[None]

    def copy(number: Int[Array, ""], pool: Pool) -> Pool:
        source, destination = (jnp.sum(pages * (fork_number == number)) for pages in (sources, destinations))
        return pool.fill(destination * pool.page_size + offsets, pool.read(source * pool.page_size + offsets))

    pool = lax.fori_loop(0, jnp.where(filled > 0, forks.sum(), 0), copy, pool)
    return pool, jnp.where(jnp.arange(table.shape[1]) < column, table[parents], table[donors])


def _numbered(chosen: Bool[Array, " W"]) -> Int[Array, " W"]:
    """0, 1, 2... for the chosen entries, and -1 for the others."""
    return jnp.where(chosen, jnp.sum(jnp.tri(len(chosen), k=-1, dtype=bool) & chosen, axis=1), -1)
