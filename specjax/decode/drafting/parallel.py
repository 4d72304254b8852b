"""Trees for drafters that predict every depth at once, so that a node's children do not depend on the node."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.decode.drafting.drafter import Context
from specjax.decode.drafting.guide import Guide
from specjax.decode.drafting.shapes import DynamicTree, StaticTree, TreeShape
from specjax.decode.sampling.select import top_k
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree
from specjax.kernels.gather import take

# Nodes' summed log-probabilities, their tokens and their parents. Nodes are numbered across levels; the root is -1.
type Level = tuple[Float[Array, "B W"], Int[Array, "B W"], Int[Array, "B W"]]


def tree_from_depths(
    shape: TreeShape, context: Context, logits: Float[Array, "B depth V"], vocabulary: Vocabulary
) -> Tree:
    """`logits[:, d]` are for the nodes at depth `d + 1`."""
    logits = guided(context.guide, logits, vocabulary)
    noisy = context.noisy(logits, jnp.arange(1, shape.depth + 1), vocabulary.token_ids)
    noisy = jnp.where(jnp.isfinite(noisy), noisy, jnp.finfo(noisy.dtype).min)
    log_probs, tokens = vocabulary.drafts(noisy, shape.branching, exact=shape.draws_in_order)

    if isinstance(shape, DynamicTree) and shape.top_k > 1:
        return best_first(context.rows.newest, tokens, log_probs, shape.size)

    shape = shape if isinstance(shape, StaticTree) else StaticTree.chain(shape.depth)
    levels, ranks = np.transpose([(len(path) - 1, path[-1]) for path in shape.choices])
    tree = static_tree(shape, context.rows.newest, tokens[:, levels, ranks], log_probs[:, levels, ranks])
    if not shape.draws_in_order:
        return tree
    logits = vocabulary.whole(logits, context.target.config.vocab_size)
    # The deepest nodes have no children, so any logits will do for them.
    depths = np.minimum([0, *map(len, shape.choices)], shape.depth - 1)
    return tree.replace(drawn_from=logits[:, depths])


def guided(guide: Guide, logits: Float[Array, "B depth V"], vocabulary: Vocabulary) -> Float[Array, "B depth V"]:
    # Past the first depth, the logits serve many nodes, and so have no one state.
    states = jnp.where(jnp.arange(logits.shape[1]) == 0, guide.root_states(len(logits)), -1)
    return guide(logits, states, vocabulary.token_ids)


def static_tree(
    shape: StaticTree, root: Int[Array, " B"], drafts: Int[Array, "B N-1"], log_probs: Float[Array, "B N-1"]
) -> Tree:
    """From each choice's token, and its log-probability given its parent."""
    paths = [(), *shape.choices]
    tree = Tree(
        tokens=jnp.concatenate([root[:, None], drafts], axis=1),
        parents=jnp.tile(jnp.array([paths.index(path[:-1]) for path in paths]), (len(root), 1)),
        live=jnp.full(len(root), shape.size),
        max_depth=shape.depth,
        is_chain=shape.branching == 1,
    )
    leads_to = np.array([[path[: len(other)] == other for other in shape.choices] for path in shape.choices])
    return tree.with_chances(jnp.exp(jnp.where(leads_to, log_probs[:, None], 0).sum(axis=-1)))


def best_first(
    root: Int[Array, " B"], tokens: Int[Array, "B depth K"], log_probs: Float[Array, "B depth K"], size: int
) -> Tree:
    """The `size` likeliest of all the paths through `tokens`, which are best first at each depth.

    The child of rank j of the i-th best node of a level is no likelier than `(i + 1) * (j + 1)` nodes of its own level,
    itself included, or than its ancestors. So only a few pairs, known beforehand, can have a place in the tree.
    """
    batch, depth, branching = tokens.shape
    scores, start, levels = jnp.zeros((batch, 1)), -1, []
    for level in range(depth):
        room, width = size - 1 - level, scores.shape[1]
        nodes, ranks = np.nonzero(np.outer(np.arange(1, width + 1), np.arange(1, branching + 1)) <= room)
        scores, pairs = top_k(scores[:, nodes] + log_probs[:, level, ranks], min(room, len(nodes)))
        levels.append((scores, take(tokens[:, level], jnp.asarray(ranks)[pairs]), start + jnp.asarray(nodes)[pairs]))
        start += width
    return likeliest_nodes(root, levels, size)


def likeliest_nodes(root: Int[Array, " B"], levels: Sequence[Level], size: int) -> Tree:
    scores, drafts, parents = (jnp.concatenate(part, axis=1) for part in zip(*levels, strict=True))

    # No child outscores its parent, and ties go to the lower index, so parents are kept, and ahead of their children.
    scores, kept = top_k(scores, size - 1)
    is_parent = take(parents, kept)[..., None] == kept[:, None]
    return Tree(
        tokens=jnp.concatenate([root[:, None], take(drafts, kept)], axis=1),
        parents=jnp.pad(jnp.sum(is_parent * jnp.arange(1, size), axis=-1), [(0, 0), (1, 0)]),
        live=jnp.full(len(root), size),
        max_depth=len(levels),
    ).with_chances(jnp.exp(scores))
