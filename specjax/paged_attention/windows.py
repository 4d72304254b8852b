"""Sliding windows, as views. Whole pages leave the table, so their cost does not grow with the context."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.paged_attention.masks import RECENT, WORD, Order, View, pack, unpack, visible
from specjax.paged_attention.pages import SPARE_PAGE, pages_for


def widest(windows: Sequence[int | None]) -> int | None:
    """None stands for no window, and so does an empty list."""
    return max(filter(None, windows)) if windows and None not in windows else None


@functools.partial(jax.jit, static_argnames=("window", "sinks", "page_size", "lanes"))
def slide(view: View, window: int, sinks: int, page_size: int, lanes: int = 1) -> View:
    """Of the slots that a query sees, keep the first `sinks` and the last `window`.

    A node sees just its ancestors, in order. So to count what it sees is to go by position, whatever its slot.
    """
    trailing, prefix = unpack(view.mask, view.mask.shape[-1] * WORD), view.prefix[:, None]
    positions = prefix[..., None] + jnp.cumsum(trailing, axis=-1) - 1
    first = positions[..., -1] + 1 - window
    if view.ahead is not None:
        first -= view.ahead
    kept = trailing & ((positions >= first[..., None]) | (positions < sinks))
    return since(view.replace(mask=pack(kept)), jnp.minimum(first, prefix), window, sinks, page_size, lanes)


def since(view: View, first: Int[Array, "B #Q"], reach: int, sinks: int, page_size: int, lanes: int = 1) -> View:
    """Hide from each query the slots from `sinks` up to its `first`, which is `prefix - reach` or later.

    The pages that lie wholly between the sinks and `prefix - reach` are never read, and may have been freed. Their
    columns leave the table `lanes` at a time, so that every other page stays in its lane; the rest get the spare page.
    """
    width = view.table.shape[1]
    if reach >= width * page_size:
        return view
    sink_pages = pages_for(sinks, page_size)
    fixed = sink_pages + -sink_pages % lanes
    span = reach if view.order is None else max(reach, RECENT)
    needed = fixed + lanes - 1 + pages_for(span + page_size + view.mask.shape[-1] * WORD, page_size)
    columns = jnp.arange(min(needed, width))
    skipped = jnp.maximum((view.prefix - span) // page_size - fixed, 0) // lanes * lanes
    true_columns = columns + skipped[:, None] * (columns >= fixed)
    behind = (true_columns >= sink_pages) & (true_columns < (view.prefix[:, None] - reach) // page_size)
    table = jnp.where(behind, SPARE_PAGE, jnp.take_along_axis(view.table, true_columns, axis=1, mode="clip"))

    slots = jnp.arange(len(columns) * page_size)
    shift = skipped * page_size
    true_slots = slots + shift[:, None, None] * (slots >= fixed * page_size)
    near = view.replace(prefix=view.prefix - shift)
    seen = visible(near, slots) & ((true_slots >= first[..., None]) | (true_slots < sinks))
    order = view.order and Order(view.order.positions - shift[:, None], view.order.slots - shift[:, None, None])
    return View(table, jnp.zeros_like(shift), near.prefix + view.extent, pack(seen), order)
