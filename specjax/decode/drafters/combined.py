"""A lookup and a model drafter share one tree: copied text runs long, and new text still drafts."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.decode.drafting.drafter import Chunk, Context, Drafter, Memory
from specjax.decode.drafting.shapes import check_range
from specjax.decode.tree import MAX_TREE_SIZE, Tree
from specjax.errors import DrafterError
from specjax.kernels.gather import take
from specjax.model.target import Target
from specjax.paged_attention.pool import Pool


class Combined(Drafter):
    """The tree holds every draft of both, and a path that both propose only once.

    `model` is handed accepted paths as long as the deeper of the two allows, which may be more than its own depth.
    """

    lookup: Drafter
    model: Drafter

    def __post_init__(self) -> None:
        if self.lookup.taps:
            raise DrafterError(f"{type(self.lookup).__name__} reads the target's states, so it cannot be the lookup")
        check_range("The size of the two trees together", self.size, 1, MAX_TREE_SIZE)

    @property
    def size(self) -> int:
        return self.lookup.size + self.model.size - 1

    @property
    def depth(self) -> int:
        return max(self.lookup.depth, self.model.depth)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.taps

    @property
    def scratch_slots(self) -> int:
        return self.model.scratch_slots

    @property
    def replays_prefixes(self) -> bool:
        return self.model.replays_prefixes

    def smaller(self) -> Self | None:
        smaller = self.replace(lookup=self.lookup.smaller() or self.lookup, model=self.model.smaller() or self.model)
        return smaller if smaller.size < self.size else None

    def horizon(self, target: Target) -> int | None:
        return self.model.horizon(target)

    def create_memory(self, target: Target, batch: int) -> tuple[Any, Any]:
        return self.lookup.create_memory(target, batch), self.model.create_memory(target, batch)

    def create_pool(self, target: Target, num_pages: int, page_size: int) -> Pool | None:
        if self.lookup.create_pool(target, num_pages, page_size) is not None:
            raise DrafterError(f"{type(self.lookup).__name__} has a cache of its own, so it cannot be the lookup")
        return self.model.create_pool(target, num_pages, page_size)

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        lookup, model = _split(memory)
        return _join(self.lookup.prefill(context, lookup, chunk), self.model.prefill(context, model, chunk))

    def commit(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        lookup, model = _split(memory)
        return _join(self.lookup.commit(context, lookup, chunk), self.model.commit(context, model, chunk))

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        lookup, model = _split(memory)
        found, lookup = self.lookup.propose(context, lookup)
        drafted, model = self.model.propose(context, model)
        root = context.rows.newest
        return _union(drafted.rooted_at(root), found.rooted_at(root)), _join(lookup, model)


def _split(memory: Memory) -> tuple[Memory, Memory]:
    lookup, model = memory.rows
    return Memory(lookup), memory.replace(rows=model)


def _join(lookup: Memory, model: Memory) -> Memory:
    return model.replace(rows=(lookup.rows, model.rows))


def _union(a: Tree, b: Tree) -> Tree:
    """The live nodes of `a`, then those of `b` that `a` lacks."""
    index = jnp.arange(a.size + b.size)
    tokens = jnp.concatenate([a.tokens, b.tokens], axis=1)
    parents = jnp.concatenate([a.parents, a.size + b.parents], axis=1)
    live = jnp.where(index < a.size, index < a.live[:, None], index - a.size < b.live[:, None])

    shared_depth = min(a.max_depth, b.max_depth)
    duplicates = jnp.all(_paths(b, shared_depth)[:, :, None] == _paths(a, shared_depth)[:, None], axis=-1)
    duplicates &= live[:, None, : a.size]
    original = jnp.where(duplicates.any(axis=-1), duplicates.argmax(axis=-1), index[a.size :])
    original = jnp.concatenate([jnp.broadcast_to(index[: a.size], a.tokens.shape), original], axis=1)

    chances = None
    if a.chances is not None and b.chances is not None:
        seconded = jnp.max(jnp.where(duplicates & live[:, a.size :, None], b.chances[..., None], 0), axis=1)
        chances = jnp.concatenate([jnp.maximum(a.chances, seconded), b.chances], axis=1)
    both = Tree(tokens, take(original, parents), a.live + b.live, max(a.max_depth, b.max_depth), chances=chances)
    merged = both.only(live & (original == index))
    return jax.tree.map(lambda x: x[:, :-1] if x.ndim > 1 else x, merged)  # the roots are one


def _paths(tree: Tree, depth: int) -> Int[Array, "B N depth+1"]:
    """Each node's tokens from itself upwards, with -1 for the root. Only paths of at most `depth` reach it."""
    lineage = tree.replace(max_depth=depth).lineage()
    return jnp.where(lineage == 0, -1, take(tree.tokens, lineage))
