"""Grow a tree level by level, for drafters that run a network one step at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.drafter import Context
from specjax.decode.sampling import Logits
from specjax.decode.select import top_k
from specjax.decode.shapes import ShapedDrafter, TreeShape
from specjax.decode.tree import Tree, take
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.masks import pack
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


class _Frontier(Struct):
    """The nodes that were expanded last, and their children."""

    states: States
    visible: Bool[Array, "B K scratch"]
    children: _Level
    pool: Pool


class GrowingDrafter(ShapedDrafter):
    """A drafter that calls `grow`."""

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
    token_ids: Int[Array, " V"] | None = None,
) -> tuple[Tree, Pool]:
    """Draft from the state `root`, in `depth - 1` steps. `token_ids` maps a reduced vocabulary to the target's.

    `open_cache(pool, live=, mask=, offset=)` is `Context.cache` given the prefix, where the scratch slots begin.
    """
    batch, width, branching = len(root), shape.width, shape.branching

    def children(states: States, log_probs: Float[Array, "B K"], level: Int[Array, ""] | int) -> _Level:
        # Ranks and scores both come from the noisy logits: clean scores would prune the token that is about to win.
        clean = logits(states)
        noisy = context.noisy(clean, level + 1, token_ids)
        noisy = jnp.where(jnp.isfinite(noisy), noisy, jnp.finfo(noisy.dtype).min)
        best, index = top_k(noisy, branching)
        summed = log_probs[..., None] + jnp.minimum(best - jax.nn.logsumexp(noisy, axis=-1, keepdims=True), 0)
        missing = [(0, 0), (0, width - states.shape[1]), (0, 0)]
        summed = jnp.pad(summed, missing, constant_values=-jnp.inf).reshape(batch, -1)
        tokens = jnp.pad(index if token_ids is None else token_ids[index], missing).reshape(batch, -1)
        drawn_from = jnp.pad(clean, missing) if shape.draws_in_order else None
        return _Level(tokens, summed, *shape.score(level, summed), drawn_from)

    def deepen(last: _Frontier, depth: Int[Array, ""]) -> tuple[_Frontier, tuple[_Level, Int[Array, "B K"]]]:
        _, chosen = top_k(last.children.expand, width)
        offset = (depth - 1) * width
        own_slot = jnp.arange(_scratch_slots(shape)) == offset + jnp.arange(width)[:, None]
        visible = take(last.visible, chosen // branching) | own_slot
        cache = open_cache(last.pool, live=width, mask=pack(visible), offset=offset)
        states, cache = step(take(last.states, chosen // branching), take(last.children.tokens, chosen), depth, cache)
        level = children(states, take(last.children.log_probs, chosen), depth)
        return _Frontier(states, visible, level.replace(logits=None), cache.pool), (level, chosen)

    first = children(root[:, None], jnp.zeros((batch, 1)), 0)
    levels, expanded = jax.tree.map(lambda x: x[None], first), jnp.zeros((0, batch, width), jnp.int32)
    if shape.depth > 1:
        states = jnp.repeat(root[:, None], width, axis=1)
        start = _Frontier(
            states, jnp.zeros((batch, width, _scratch_slots(shape)), bool), first.replace(logits=None), pool
        )
        deeper: _Level
        end, (deeper, expanded) = lax.scan(deepen, start, jnp.arange(1, shape.depth))
        levels, pool = jax.tree.map(lambda *parts: jnp.concatenate(parts), levels, deeper), end.pool
    tree = _prune(shape, context.rows.newest, levels, expanded)
    if tree.drawn_from is not None:
        tree = tree.replace(drawn_from=over_vocabulary(tree.drawn_from, context.target.config.vocab_size, token_ids))
    return tree, pool


def over_vocabulary(logits: Float[Array, "B N D"], size: int, token_ids: Int[Array, " D"] | None) -> Logits:
    """A drafter's logits under the target's ids, with -inf for the tokens that it cannot propose."""
    token_ids = jnp.arange(logits.shape[-1]) if token_ids is None else token_ids
    return jnp.full((*logits.shape[:-1], size), -jnp.inf).at[..., token_ids].set(logits)


def _prune(shape: TreeShape, root: Int[Array, " B"], levels: _Level, expanded: Int[Array, "depth-1 B K"]) -> Tree:
    """Keep the best candidates, best first. No child outscores its parent, so parents stay ahead of their children."""
    _, batch, per_level = levels.tokens.shape

    def flat(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(batch, -1, *x.shape[3:])

    # Candidates are numbered across the levels, and the root is -1.
    level_starts = per_level * jnp.arange(len(expanded))[:, None, None]
    expanded = flat(jnp.concatenate([jnp.full((1, batch, shape.width), -1), expanded + level_starts]))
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
    if levels.logits is None:
        return tree
    nodes = jnp.pad(kept, [(0, 0), (1, 0)], constant_values=-1)
    return tree.replace(
        drawn_from=take(flat(levels.logits), jnp.argmax(nodes[..., None] == expanded[:, None], axis=-1))
    )
