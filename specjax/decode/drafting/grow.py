"""Grow a tree level by level, for drafters that run a network one step at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from specjax.decode.drafting.drafter import Context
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


class _Level(Struct):
    """The candidates at one depth. Number c is the child of rank `c % branching` of node `c // branching`."""

    tokens: Int[Array, "B C"]
    log_probs: Float[Array, "B C"]  # summed from the root
    keep: Float[Array, "B C"]
    expand: Float[Array, "B C"]
    logits: Float[Array, "B K V"] | None  # what they were drawn from, if they count as true draws


class _Growth(Struct):
    levels: _Level  # stacked by depth
    expanded: Int[Array, "depth B K"]  # each level's parents. Candidates are numbered across levels; the root is -1
    last: _Level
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
        states: States, marks: Int[Array, "B K"], log_probs: Float[Array, "B K"], level: Int[Array, ""] | int
    ) -> _Level:
        # Ranks and scores both come from the noisy logits: clean scores would prune the token that is about to win.
        clean = context.guide(logits(states), marks, vocabulary.token_ids)
        noisy = context.noisy(clean, level + 1, vocabulary.token_ids)
        noisy = jnp.where(jnp.isfinite(noisy), noisy, jnp.finfo(noisy.dtype).min)
        own, tokens = vocabulary.drafts(noisy, branching, exact=shape.draws_in_order)
        summed = log_probs[..., None] + own
        missing = [(0, 0), (0, width - states.shape[1]), (0, 0)]
        summed = jnp.pad(summed, missing, constant_values=-jnp.inf).reshape(batch, -1)
        tokens = jnp.pad(tokens, missing).reshape(batch, -1)
        drawn_from = jnp.pad(clean, missing) if shape.draws_in_order else None
        return _Level(tokens, summed, *shape.score(level, summed), drawn_from)

    def deepen(depth: Int[Array, ""], grown: _Growth) -> _Growth:
        last = grown.last
        _, chosen = top_k(last.expand, width)
        offset = (depth - 1) * width
        parents = lax.div(chosen, branching)
        visible = take(grown.visible, parents) | _bits(offset + jnp.arange(width), words)
        cache = open_cache(grown.pool, live=width, mask=visible, offset=offset)
        tokens = take(last.tokens, chosen)
        states, cache = step(take(grown.states, parents), tokens, depth, cache)
        marks = context.guide.step(take(grown.marks, parents), tokens)
        level = children(states, marks, take(last.log_probs, chosen), depth)

        # A select, not a slice update: XLA makes that a copy addressed from the host, which no CUDA graph can hold.
        def record(old: Array, new: Array) -> Array:
            return jnp.where((jnp.arange(len(old)) == depth).reshape(-1, *[1] * new.ndim), new, old)

        expanded = record(grown.expanded, chosen + (depth - 1) * width * branching)
        return _Growth(jax.tree.map(record, grown.levels, level), expanded, level, states, marks, visible, cache.pool)

    marks = context.guide.root_states(batch)
    first = children(root[:, None], marks, jnp.zeros((batch, 1)), 0)
    grown = _Growth(
        levels=jax.tree.map(lambda x: jnp.repeat(x[None], shape.depth, axis=0), first),
        expanded=jnp.full((shape.depth, batch, width), -1),
        last=first,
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


def _prune(shape: TreeShape, root: Int[Array, " B"], levels: _Level, expanded: Int[Array, "depth B K"]) -> Tree:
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
