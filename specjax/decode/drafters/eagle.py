"""EAGLE-1, -2 and -3. The first two differ only in the shape of the tree, and the third in its network.

P-EAGLE is EAGLE-3 with masks in place of the drafts, so that all its steps run side by side.
"""

import functools
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.drafting import grow
from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.drafting.parallel import tree_from_depths
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree
from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.kernels.gather import take
from specjax.model.draft.eagle import Eagle3Head, EagleHead
from specjax.model.layers.block import Hidden
from specjax.model.target import Target
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.masks import View
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.windows import since, widest
from specjax.pytree import Struct, static

# The static tree of the EAGLE-1 paper, `mc_sim_7b_63` in its code.
EAGLE_CHOICES = (
    *((0,), (1,), (2,), (3,)),
    *((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0)),
    *((0, 0, 0), (0, 0, 1), (0, 0, 2), (0, 1, 0), (0, 1, 1), (0, 2, 0), (0, 2, 1), (1, 0, 0)),
    *((0, 0, 0, 0), (0, 0, 0, 1), (0, 0, 0, 2)),
    *((0, 0, 0, 0, 0), (0, 0, 0, 0, 1)),
)


class Eagle(grow.GrowingDrafter):
    """Its cache is as long as the target's, and it remembers its output at the last slot, which took the newest token.

    The pass that takes in an accepted path is thus also the first draft step of the next round. A prompt of one token
    has no slot yet, so its first drafts are blind.
    """

    head: EagleHead
    window: int | None = static(default=None)  # how many slots a step sees, besides the drafts that lead to it

    def __post_init__(self) -> None:
        if self.window is not None and (type(self.window) is not int or self.window < 1):
            raise DrafterError(f"window must be a positive integer, not {self.window!r}")

    @property
    def taps(self) -> tuple[int, ...]:
        if self.head.config.taps is None:
            raise DrafterError("This EAGLE head does not know which layers to read; load it with `load_eagle`")
        return self.head.config.taps

    @property
    def is_parallel(self) -> bool:
        return self.head.config.mask_token_id is not None

    @property
    def guided(self) -> bool:  # type: ignore[override]
        return not self.is_parallel

    @property
    def scratch_slots(self) -> int:
        return self.depth - 1 if self.is_parallel else super().scratch_slots

    @property
    def _windows(self) -> list[int | None]:
        trained = self.head.config.windows or (None,) * self.head.config.layers.num_layers
        return [min(filter(None, (window, self.window)), default=None) for window in trained]

    def horizon(self, target: Target) -> int | None:
        return widest(self._windows)

    def create_memory(self, target: Target, batch: int) -> Float[Array, "B H"]:
        self.head.config.check_fits(target.config)
        return jnp.zeros((batch, self.head.config.layers.hidden_size), self.head.dtype)

    def create_pool(self, target: Target, num_pages: int, page_size: int) -> Pool:
        return self.head.create_pool(num_pages, page_size)

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        assert memory.pool is not None
        width = chunk.states.shape[1]
        cache = context.cache(memory.pool, prefix=chunk.start, live=chunk.count, mask=width)
        states, positions = self.head.project(chunk.states, context.backend), chunk.positions(width)
        states, cache = self._run(context, states, chunk.tokens[:, 1:], positions, cache, lambda n: positions + 1 - n)
        return Memory(jnp.where(chunk.count[:, None] > 0, take(states, chunk.count - 1), memory.rows), cache.pool)

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        assert memory.pool is not None
        last = context.rows.cached[:, None] - 1
        target, vocabulary = Vocabulary.of_head(context.target, self.head.token_ids(), own=self.head.head is not None)
        if self.is_parallel:
            states, pool = self._every_depth(context, memory.rows, memory.pool)
            logits = self.head.logits(target, states, context.backend)
            return tree_from_depths(self.shape, context, logits, vocabulary), memory.replace(pool=pool)

        def step(
            parents: Hidden, tokens: Int[Array, "B K"], depth: Int[Array, ""], cache: PagedCache
        ) -> tuple[Hidden, PagedCache]:
            # As in training, drafts keep the window of the slot that they grew from.
            return self._run(context, parents, tokens, last + depth, cache, lambda n: last + 1 - n)

        tree, pool = grow.grow(
            self.shape,
            context,
            memory.pool,
            root=memory.rows,
            logits=functools.partial(self.head.logits, target, backend=context.backend),
            step=step,
            open_cache=functools.partial(context.cache, prefix=context.rows.cached),
            vocabulary=vocabulary,
        )
        return tree, memory.replace(pool=pool)

    def _every_depth(
        self, context: Context, first: Float[Array, "B H"], pool: Pool
    ) -> tuple[Float[Array, "B depth H"], Pool]:
        """The last slot gave the `first` depth, and a masked slot after it gives each of the others."""
        head = self.head
        masks = self.depth - 1
        assert isinstance(head, Eagle3Head) and head.mask_states is not None and head.config.mask_token_id is not None
        if not masks:
            return first[:, None], pool
        state = head.project(head.mask_states[...].reshape(1, 1, head.config.tap_count, -1), context.backend)
        states = jnp.tile(state, (len(first), masks, 1))
        tokens = jnp.full(states.shape[:2], head.config.mask_token_id)
        last = context.rows.cached[:, None] - 1
        positions = last + 1 + jnp.arange(masks)
        cache = context.cache(pool, prefix=context.rows.cached, live=masks, mask=masks)
        # As in training, a window slides with each mask, but never past the last slot.
        states, cache = self._run(
            context, states, tokens, positions, cache, lambda n: jnp.minimum(positions + 1 - n, last)
        )
        # With no slot to see, all masks come out alike, and rounding would choose among their paths.
        states = jnp.where(last[..., None] < 0, 0, states)
        return jnp.concatenate([first[:, None], states], axis=1), cache.pool

    def _run(
        self,
        context: Context,
        states: Hidden,
        tokens: Int[Array, "B Q"],
        positions: Int[Array, "B #Q"],
        cache: PagedCache,
        window_start: Callable[[int], Int[Array, "B #Q"]],
    ) -> tuple[Hidden, PagedCache]:
        """`window_start` gives the first slot that each query sees, under a window of some size."""
        view, page_size = cache.view, cache.pool.page_size
        views = tuple(
            view if window is None else since(view, window_start(window), window, 0, page_size)
            for window in self._windows
        )
        states, sliding = self.head(context.target, states, tokens, positions, _SlidingCache(cache, views))
        return states, sliding.cache


class _SlidingCache(Struct):
    """A cache of which each layer has its own view."""

    cache: PagedCache
    views: tuple[View, ...]

    @property
    def backend(self) -> Backend:
        return self.cache.backend

    def attend(self, layer: int, heads: Heads) -> tuple[Array, Self]:
        mixed, cache = self.cache.replace(view=self.views[layer]).attend(layer, heads)
        return mixed, self.replace(cache=cache)
