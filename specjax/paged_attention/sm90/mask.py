"""A view in the form that the Mosaic kernel reads: page by page, so that it never shifts a mask or tests a length.

This depends on no layer, so XLA computes it once for a forward pass.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from specjax.paged_attention.masks import RECENT, WORD, View
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_ALL = 0xFFFFFFFF


class Bounds[T](NamedTuple):
    """Of a tile, in columns of the table."""

    first_masked: T  # the first of the pages that have masks
    whole: T  # how many pages all of its rows see whole
    far: T  # how many pages have far keys for any row
    near_start: T
    near_stop: T
    end: T  # the first slot, and not column, that may hold garbage


def near_column(positions: Int[Array, "..."]) -> Int[Array, "..."]:
    """A query's near pages are those from this column on, which hold every key that a tree may have displaced."""
    return jnp.maximum(positions + 1 - RECENT, 0) // PAGE_SIZE


def page_masks(view: View, group: int, tile: int) -> tuple[UInt32[Array, "B 2 J 2 R"], Int[Array, "B tiles 6"]]:
    """The far and the near masks for J pages around the prefix's end, and the `Bounds` of each tile of `tile` rows.

    Row `q * group + g` belongs to query q. Without an `Order`, every key is far.
    """
    batch, count, _ = view.mask.shape
    first = view.prefix // PAGE_SIZE - 1
    before = jnp.broadcast_to(jnp.where(first < 0, 0, jnp.uint32(_ALL))[:, None, None], (batch, count, 2))
    words = jnp.concatenate([before, _aligned(view)], axis=-1)
    columns = first[:, None, None] + jnp.arange(words.shape[-1]) // 2
    is_near = False if view.order is None else columns >= near_column(view.order.positions)[..., None]
    words = jnp.stack([jnp.where(is_near, 0, words), jnp.where(is_near, words, 0)], axis=1)
    # Repeating the last query as padding leaves the last tile's bounds as they are.
    query = jnp.minimum(jnp.arange(count * group + -(count * group) % tile) // group, count - 1)
    masks = words[:, :, query].reshape(batch, 2, len(query), -1, 2).transpose(0, 1, 3, 4, 2)

    pages = masks.shape[2]
    if view.order is None and len(query) == tile:
        return masks, _bounds_of_a_draft(view, pages)
    far, near = jnp.unstack(masks.reshape(*masks.shape[:4], -1, tile), axis=1)
    page = jnp.arange(pages)[:, None, None, None]
    axes = (1, 2, 4)
    start = first[:, None]
    near_start = start + jnp.where(near == 0, pages, page).min(axis=axes)
    bounds = Bounds(
        first_masked=start,
        whole=start + jnp.where(far == jnp.uint32(_ALL), pages, page).min(axis=axes),
        far=jnp.maximum(start + jnp.where(far == 0, 0, page + 1).max(axis=axes), 0),
        near_start=near_start,
        near_stop=jnp.maximum(start + jnp.where(near == 0, 0, page + 1).max(axis=axes), near_start),
        end=(view.prefix + view.extent)[:, None],
    )
    return masks, jnp.stack(jnp.broadcast_arrays(*bounds), axis=-1)


def _bounds_of_a_draft(view: View, pages: int) -> Int[Array, "B 1 6"]:
    """A drafter's one tile reads every page up to its own slots. Finding that in the masks takes several kernels."""
    first = view.prefix // PAGE_SIZE - 1
    end = view.prefix + view.extent
    stop = first + pages
    far = jnp.minimum(pages_for(end, PAGE_SIZE), stop)
    bounds = Bounds(first_masked=first, whole=first + 1, far=far, near_start=stop, near_stop=stop, end=end)
    return jnp.stack(bounds, axis=-1)[:, None]


def _aligned(view: View) -> UInt32[Array, "B Q words"]:
    """The mask with bit 0 at the start of a page: ones for the rest of the prefix, and zeros past the extent."""
    width = view.mask.shape[-1]
    lead = (view.prefix % PAGE_SIZE)[:, None, None]
    padded = jnp.pad(view.mask, [(0, 0), (0, 0), (0, 2 + width % 2)])
    starts = WORD * jnp.arange(padded.shape[-1])

    def moved(words: int) -> UInt32[Array, "B Q words"]:
        return jnp.roll(padded, words, axis=-1)

    def below(bits: Int[Array, "B 1 1"]) -> UInt32[Array, "B 1 words"]:
        return ~(jnp.uint32(_ALL) << jnp.clip(bits - starts, 0, WORD).astype(jnp.uint32))

    shift = (lead % WORD).astype(jnp.uint32)
    own = jnp.where(lead < WORD, padded, moved(1)) << shift
    carried = jnp.where(lead < WORD, moved(1), moved(2)) >> (WORD - shift)
    return (own | carried | below(lead)) & below(lead + view.extent[:, None, None])
