"""A small language model drafts for a large one with the same tokenizer."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.drafting import grow
from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.drafting.shapes import TreeShape
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree
from specjax.kernels.gather import take
from specjax.model.target import Target
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.pool import Pool


class DraftModel(grow.GrowingDrafter):
    """Its cache runs one token ahead of the target's, and it remembers its state at that newest token.

    The pass that takes in an accepted path is thus also the first draft step of the next round.
    """

    model: Target
    replays_prefixes = False

    def horizon(self, target: Target) -> int | None:
        return self.model.config.horizon if self.model.config.sinks <= target.config.sinks else None

    def create_memory(self, target: Target, batch: int) -> Float[Array, "B H"]:
        return jnp.zeros((batch, self.model.config.hidden_size), self.model.dtype)

    def create_pool(self, target: Target, num_pages: int, page_size: int) -> Pool:
        return self.model.create_pool(num_pages, page_size)

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        assert memory.pool is not None
        width = chunk.tokens.shape[1]
        cache = context.cache(memory.pool, prefix=chunk.start, live=chunk.count + 1, mask=width)
        final, _, cache = self.model(chunk.tokens, chunk.positions(width), cache)
        return Memory(take(final, chunk.count), cache.pool)

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        assert memory.pool is not None
        open_cache = functools.partial(context.cache, prefix=context.rows.cached + 1)
        tree, pool = grow_with_model(self.shape, context, self.model, memory.pool, memory.rows, open_cache)
        return tree, memory.replace(pool=pool)


def grow_with_model(
    shape: TreeShape,
    context: Context,
    model: Target,
    pool: Pool,
    root: Float[Array, "B H"],
    open_cache: Callable[..., PagedCache],
) -> tuple[Tree, Pool]:
    """`grow` for a language model, whose state at each row's newest token is `root`."""
    head, vocabulary = Vocabulary.of(model)

    def step(
        _: grow.States, tokens: Int[Array, "B K"], depth: Int[Array, ""], cache: PagedCache
    ) -> tuple[grow.States, PagedCache]:
        final, _, cache = model(tokens, context.rows.cached[:, None] + depth, cache)
        return final, cache

    def logits(states: grow.States) -> Float[Array, "B K V"]:
        # Models that share a tokenizer may still pad their embeddings to different sizes.
        return head.logits(states, context.backend)[..., : context.target.config.vocab_size]

    return grow.grow(
        shape, context, pool, root=root, logits=logits, step=step, open_cache=open_cache, vocabulary=vocabulary
    )
