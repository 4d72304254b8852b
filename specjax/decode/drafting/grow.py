"""Grow a tree level by level, for drafters that run a network one step at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from specjax.decode.drafting.drafter import Context
from specjax.decode.drafting.level import Chosen, Level, offered
from specjax.decode.drafting.shapes import ShapedDrafter, TreeShape
from specjax.decode.sampling.select import top_k
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree
from specjax.kernels.gather import take
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.masks import WORD
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct

type States = Float[Array, "B K H"]

# (the states of the nodes' parents, the nodes' tokens, their depth, a cache that shows each node its ancestors)
# -> (the nodes' states, the cache)
type Step = Callable[[States, Int[Array, "B K"], Int[Array, ""], PagedCache], tuple[States, PagedCache]]


class _Growth(Struct):
    levels: Level  # stacked by depth
    expanded: Int[Array, "depth B K"]  # each level's parents. Candidates are numbered across levels; the root is -1
    last: Level
    chosen: Chosen
    states: States  # of the nodes that were expanded last
    marks: Int[Array, "B K"]  # their states in the guide
    visible: UInt32[Array, "B K W"]  # their ancestors' slots, as a mask
    pool: Pool


class GrowingDrafter(ShapedDrafter):
    """A drafter that calls `grow`."""

    guided = True

    @property
    def scratch_slots(self) -> int:
        return _scratch_slots(self.shape)


def _scratch_slots(shape: TreeShape) -> int:
    return (shape.depth - 1) * shape.width


def grow(
    shape: TreeShape,
    context: Context,
    pool: Pool,
    *,
    root: Float[Array, "B H"],
    logits: Callable[[States], Float[Array, "B K V"]],
    step: Step,
    open_cache: Callable[..., PagedCache],
    vocabulary: Vocabulary,
) -> tuple[Tree, Pool]:
    """Draft from the state `root`, in `depth - 1` steps. `vocabulary` is that of `logits`.

    `open_cache(pool, live=, mask=, offset=)` is `Context.cache` given the prefix, where the scratch slots begin.
    """
    batch, width, branching = len(root), shape.width, shape.branching
    words = -(-_scratch_slots(shape) // WORD)

    def children(
        states: States, marks: Int[Array, "B K"], log_probs: Float[Array, "B _"], depth: Int[Array, ""] | int
    ) -> tuple[Level, Chosen]:
        # Ranks and scores both come from the noisy logits: clean scores would prune the token that is about to win.
        clean = context.guide(logits(states), marks, vocabulary.token_ids)
        noisy = context.noisy(clean, depth + 1, vocabulary.token_ids)
        noisy = jnp.where(jnp.isfinite(noisy), noisy, jnp.finfo(noisy.dtype).min)
        level, chosen = offered(shape, depth, noisy, log_probs, vocabulary, context.backend)
        if shape.draws_in_order:
            level = level.replace(logits=jnp.pad(clean, [(0, 0), (0, width - states.shape[1]), (0, 0)]))
        return level, chosen

    def deepen(depth: Int[Array, ""], grown: _Growth) -> _Growth:
        chosen = grown.chosen.numbers[:, :width]
        offset = (depth - 1) * width
        parents = lax.div(chosen, branching)
        visible = take(grown.visible, parents) | _bits(offset + jnp.arange(width), words)
        cache = open_cache(grown.pool, live=width, mask=visible, offset=offset)
        tokens = take(grown.last.tokens, chosen)
        states, cache = step(take(grown.states, parents), tokens, depth, cache)
        marks = context.guide.step(take(grown.marks, parents), tokens)
        level, later = children(states, marks, grown.chosen.log_probs, depth)

        # A select, not a slice update: XLA makes that a copy addressed from the host, which no CUDA graph can hold.
        def record(old: Array, new: Array) -> Array:
            return jnp.where((jnp.arange(len(old)) == depth).reshape(-1, *[1] * new.ndim), new, old)

        expanded = record(grown.expanded, chosen + (depth - 1) * width * branching)
        levels = jax.tree.map(record, grown.levels, level)
        return _Growth(levels, expanded, level, later, states, marks, visible, cache.pool)

    marks = context.guide.root_states(batch)
    first, chosen = children(root[:, None], marks, jnp.zeros((batch, 1)), 0)
    grown = _Growth(
        levels=jax.tree.map(lambda x: jnp.repeat(x[None], shape.depth, axis=0), first),
        expanded=jnp.full((shape.depth, batch, width), -1),
        last=first,
        chosen=chosen,
        states=jnp.repeat(root[:, None], width, axis=1),
        marks=jnp.repeat(marks, width, axis=1),
        visible=jnp.zeros((batch, width, words), jnp.uint32),
        pool=pool,
    )
    if shape.depth > 1:
        # A pass of a loop costs a GPU some 9 microseconds, which matters beside a step of one layer.
        unroll = context.backend not in ("xla", "native") and len(pool.data) == 1
        grown = lax.fori_loop(1, shape.depth, deepen, grown, unroll=unroll)
    tree = _prune(shape, context.rows.newest, grown.levels, grown.expanded)
    if tree.drawn_from is not None:
        tree = tree.replace(drawn_from=vocabulary.whole(tree.drawn_from, context.target.config.vocab_size))
    return tree, grown.pool


def _bits(slots: Int[Array, " K"], words: int) -> UInt32[Array, "K W"]:
    """A mask for each slot that shows it alone."""
    place = slots[:, None] - WORD * jnp.arange(words)
    return jnp.where((place >= 0) & (place < WORD), jnp.uint32(1) << place.astype(jnp.uint32), 0)


def _prune(shape: TreeShape, root: Int[Array, " B"], levels: Level, expanded: Int[Array, "depth B K"]) -> Tree:
    """Keep the best candidates, best first. No child outscores its parent, so parents stay ahead of their children."""

    def flat(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(len(root), -1, *x.shape[3:])

    expanded = flat(expanded)
    if shape.branching == 1:
        tree, kept = Tree.chain(root, flat(levels.tokens)), expanded + 1
    else:
        scores, kept = top_k(flat(levels.keep), shape.size - 1)
        is_parent = take(expanded, kept // shape.branching)[..., None] == kept[:, None]
        tree = Tree(
            tokens=jnp.concatenate([root[:, None], take(flat(levels.tokens), kept)], axis=1),
            parents=jnp.pad(jnp.sum(is_parent * jnp.arange(1, shape.size), axis=-1), [(0, 0), (1, 0)]),
            live=1 + jnp.sum(scores > -jnp.inf, axis=1),
            max_depth=shape.depth,
        )
    drafts = flat(levels.log_probs) if shape.branching == 1 else take(flat(levels.log_probs), kept)
    tree = tree.with_chances(jnp.exp(drafts))
    if levels.logits is None:
        return tree
    nodes = jnp.pad(kept, [(0, 0), (1, 0)], constant_values=-1)
    return tree.replace(
        drawn_from=take(flat(levels.logits), jnp.argmax(nodes[..., None] == expanded[:, None], axis=-1))
    )
