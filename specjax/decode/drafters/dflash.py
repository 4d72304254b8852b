"""DFlash: a whole block of drafts from one pass of a small network."""

from typing import Self

import jax.numpy as jnp

from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.drafting.parallel import tree_from_depths
from specjax.decode.drafting.shapes import MAX_DEPTH, ShapedDrafter, StaticTree, TreeShape
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree, take
from specjax.errors import DrafterError
from specjax.model.draft.dflash import DFlashNetwork, Sight
from specjax.model.target import Target
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.masks import View, pack
from specjax.paged_attention.pages import pages_for
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.windows import widest


class DFlash(ShapedDrafter):
    """Its pool holds keys and values made from the target's states. The block's own lie after them, as scratch.

    The slots of a block see each other, so it always runs at its trained size, however shallow the tree.
    """

    network: DFlashNetwork

    def __post_init__(self) -> None:
        config = self.network.config
        if self.depth > config.max_drafts:
            raise DrafterError(
                f"This DFlash drafter's block of {config.block_size} gives a depth of at most {config.max_drafts}, "
                f"not {self.depth}"
            )

    @classmethod
    def create(cls, network: DFlashNetwork, shape: TreeShape | None = None) -> Self:
        """By default the whole block as a chain."""
        return cls(shape or StaticTree.chain(min(network.config.max_drafts, MAX_DEPTH)), network)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.network.config.taps

    @property
    def scratch_slots(self) -> int:
        return self.network.config.block_size - 1

    def horizon(self, target: Target) -> int | None:
        return widest([sight.window for sight in self.network.config.sights])

    def create_pool(self, target: Target, num_pages: int, page_size: int) -> Pool:
        self.network.check_fits(target.config)
        return self.network.create_pool(num_pages, page_size)

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        assert memory.pool is not None
        positions = chunk.positions(chunk.states.shape[1])
        live = context.active[:, None] & (positions < (chunk.start + chunk.count)[:, None])
        entries = self.network.context_entries(chunk.states, positions, context.backend)
        return Memory(pool=memory.pool.fill(memory.pool.locate(context.table, positions, live), entries))

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        assert memory.pool is not None
        config, rows = self.network.config, context.rows
        cache = context.cache(memory.pool, prefix=rows.cached, live=config.block_size, mask=config.block_size)
        views = {sight: _view(sight, cache) for sight in dict.fromkeys(config.sights)}
        by_layer = [views[sight] for sight in config.sights]
        final, cache = self.network(rows.newest, rows.cached, context.target, cache, by_layer)
        own = self.network.head is not None
        target, vocabulary = Vocabulary.of_head(context.target, self.network.token_ids, own=own)
        logits = self.network.logits(final[:, : self.depth], target, context.backend)
        return tree_from_depths(self.shape, context, logits, vocabulary), Memory(pool=cache.pool)


def _view(sight: Sight, cache: PagedCache) -> View:
    """What a block that `cache` is about to write may see."""
    view, page_size = cache.view, cache.pool.page_size
    batch, block = cache.addresses.shape
    slots = jnp.arange(block)
    if sight.window is None:
        return view.replace(mask=jnp.tile(pack(sight.visible(slots[:, None], slots)), (batch, 1, 1)))

    # A view cannot hide part of its prefix. So drop the pages before the window, and mask the rest slot by slot.
    pages = min(pages_for(page_size - 1 + sight.window + block, page_size), view.table.shape[1])
    dropped = jnp.maximum(view.prefix - sight.window, 0) // page_size
    context = view.prefix - dropped * page_size
    keys = jnp.arange(pages * page_size) - context[:, None, None]
    return View(
        table=take(view.table, dropped[:, None] + jnp.arange(pages)),
        prefix=jnp.zeros_like(context),
        extent=context + view.extent,
        mask=pack(sight.visible(slots[:, None], keys)),
    )
