"""DFlash, DSpark and DFlash2: a whole block of drafts from one pass of a small network."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.drafting.parallel import guided, tree_from_depths
from specjax.decode.drafting.shapes import MAX_DEPTH, DynamicTree, ShapedDrafter, StaticTree, TreeShape
from specjax.decode.drafting.shortlist import BUCKETS, best_of_buckets
from specjax.decode.drafting.successors import Candidates, Carried, tree_from_successors
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree
from specjax.errors import DrafterError
from specjax.kernels.gather import take
from specjax.model.draft.dflash import DFlashConfig, DFlashNetwork, Sight
from specjax.model.target import Target
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.masks import View, pack
from specjax.paged_attention.pages import pages_for
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.windows import widest

_TOP_K = 8


class DFlash(ShapedDrafter):
    """Its pool holds keys and values made from the target's states. The block's own lie after them, as scratch.

    The slots of a block see each other, so it always runs at its trained size, however shallow the tree.
    """

    network: DFlashNetwork

    def __post_init__(self) -> None:
        config = self.network.config
        if self.depth > config.max_drafts:
            raise DrafterError(
                f"This {config.name} drafter's block of {config.block_size} gives a depth of at most "
                f"{config.max_drafts}, not {self.depth}"
            )
        if config.successors and self.shape.branching > candidate_count(config):
            raise DrafterError(
                f"This {config.name} drafter chooses among {candidate_count(config)} tokens at each depth, "
                f"so a node cannot have {self.shape.branching} children; lower top_k, or the ranks in choices"
            )

    @classmethod
    def create(cls, network: DFlashNetwork, shape: TreeShape | None = None) -> Self:
        """By default the whole block: as a tree if a draft's score depends on its parent, and else as a chain."""
        config = network.config
        depth = min(config.max_drafts, MAX_DEPTH)
        top_k = min(_TOP_K, candidate_count(config)) if config.successors else 1
        return cls(shape or (DynamicTree.create(depth, top_k) if top_k > 1 else StaticTree.chain(depth)), network)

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
        final = final[:, : self.depth]
        logits = self.network.logits(final, target, context.backend)
        if config.successors:
            tree = self._tree_by_parents(context, final, logits, vocabulary)
        else:
            tree = tree_from_depths(self.shape, context, logits, vocabulary)
        return tree, Memory(pool=cache.pool)

    def _tree_by_parents(
        self,
        context: Context,
        final: Float[Array, "B depth H"],
        logits: Float[Array, "B depth D"],
        vocabulary: Vocabulary,
    ) -> Tree:
        head = self.network.successors
        assert head is not None
        logits = guided(context.guide.replace(reach=None), logits, vocabulary)
        logits, columns = self._shortlist(context, logits, vocabulary)
        token_ids = self.network.token_ids
        candidates = Candidates(columns if token_ids is None else token_ids[columns], logits)
        codes = head.successor_codebook.lookup(columns)
        prepared = head.prepare(final, context.backend)

        def correct(level: int, parents: Int[Array, "B W"], carried: Carried) -> tuple[Float[Array, "B W C"], Carried]:
            queries, carried = head.query(prepared[:, level, None], parents, carried, context.backend)
            return jnp.einsum("bwr,bcr->bwc", queries, codes[:, level], preferred_element_type=jnp.float32), carried

        return tree_from_successors(self.shape, context, candidates, correct, jnp.zeros_like(codes[:, 0, :1]))

    def _shortlist(
        self, context: Context, logits: Float[Array, "B depth D"], vocabulary: Vocabulary
    ) -> tuple[Float[Array, "B depth C"], Int[Array, "B depth C"]]:
        """Logits, and their places in the draft vocabulary. Noise has no say in it, as rejection sampling requires."""
        config = self.network.config
        logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
        if config.successors and config.successors.top_k:
            return vocabulary.top(logits, config.successors.top_k)
        is_split = self.network.head is None and context.target.output_head.spec.devices > 1
        logits, columns = best_of_buckets(logits, vocabulary, candidate_count(config), is_split=is_split)
        return logits, jnp.minimum(columns, config.drafted - 1)


def candidate_count(config: DFlashConfig) -> int:
    """How many tokens at each depth are scored by their parents."""
    assert config.successors is not None
    return config.successors.top_k or min(BUCKETS, config.drafted)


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
