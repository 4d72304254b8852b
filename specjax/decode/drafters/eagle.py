"""EAGLE-1, -2 and -3. The first two differ only in the shape of the tree, and the third in its network."""

import functools
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.drafting import grow
from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree, take
from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.model.draft.eagle import EagleHead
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
        states, cache = self._run(context, states, chunk.tokens[:, 1:], positions, cache, window_ends=positions)
        return Memory(jnp.where(chunk.count[:, None] > 0, take(states, chunk.count - 1), memory.rows), cache.pool)

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        assert memory.pool is not None
        last = context.rows.cached[:, None] - 1

        def step(
            parents: Hidden, tokens: Int[Array, "B K"], depth: Int[Array, ""], cache: PagedCache
        ) -> tuple[Hidden, PagedCache]:
            # As in training, drafts keep the window of the slot that they grew from.
            return self._run(context, parents, tokens, last + depth, cache, window_ends=last)

        target, vocabulary = Vocabulary.of_head(context.target, self.head.token_ids(), own=self.head.head is not None)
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

    def _run(
        self,
        context: Context,
        states: Hidden,
        tokens: Int[Array, "B Q"],
        positions: Int[Array, "B #Q"],
        cache: PagedCache,
        window_ends: Int[Array, "B #Q"],
    ) -> tuple[Hidden, PagedCache]:
        view, page_size = cache.view, cache.pool.page_size
        views = tuple(
            view if window is None else since(view, window_ends + 1 - window, window, 0, page_size)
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
