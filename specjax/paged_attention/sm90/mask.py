"""A view in the form that the Mosaic kernel reads: page by page, so that it never shifts a mask or tests a length.

This depends on no layer, so XLA computes it once for a forward pass.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from specjax.paged_attention.masks import WORD, View
from specjax.paged_attention.pages import PAGE_SIZE

_ALL = 0xFFFFFFFF


def page_masks(view: View, group: int, tile: int) -> tuple[UInt32[Array, "B J 2 R"], Int[Array, "B tiles 4"]]:
    """Masks for the J pages from the one in which the prefix ends, and the bounds of each tile of `tile` rows.

    Row `q * group + g` belongs to query q. A tile's bounds are: the first of those J pages, how many pages all of
    its rows see whole, how many pages any of them sees, and the first slot that may hold garbage.
    """
    batch, count, _ = view.mask.shape
    first, end = view.prefix // PAGE_SIZE, view.prefix + view.extent
    words = _aligned(view)
    # Repeating the last query as padding leaves the last tile's bounds as they are.
    query = jnp.minimum(jnp.arange(count * group + -(count * group) % tile) // group, count - 1)
    masks = words[:, query].reshape(batch, len(query), -1, 2).transpose(0, 2, 3, 1)

    tiled = masks.reshape(*masks.shape[:3], -1, tile)
    pages = masks.shape[1]
    page = jnp.arange(pages)[:, None, None, None]
    whole = jnp.where(tiled == jnp.uint32(_ALL), pages, page).min(axis=(1, 2, 4))
    seen = jnp.where(tiled == 0, 0, page + 1).max(axis=(1, 2, 4))
    first, end = first[:, None], end[:, None]
    return masks, jnp.stack(jnp.broadcast_arrays(first, first + whole, first + seen, end), axis=-1)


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
