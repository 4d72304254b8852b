"""Trees for drafters that predict every depth at once, and then correct each node's logits by its parent.

A level takes one small matmul over that depth's candidates, and reads neither the network nor the whole vocabulary.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.decode.drafting.drafter import Context
from specjax.decode.drafting.guide import Guide
from specjax.decode.drafting.parallel import likeliest_nodes, static_tree
from specjax.decode.drafting.shapes import DynamicTree, StaticTree, TreeShape
from specjax.decode.sampling.select import top_k
from specjax.decode.tree import Tree
from specjax.kernels.gather import take
from specjax.pytree import Struct

type Carried = Float[Array, "B W R"]

# (the level, counted from 0, the tokens of its parents, what they carry)
# -> (what each parent adds to each candidate's logit, what its children carry)
type Correct = Callable[[int, Int[Array, "B W"], Carried], tuple[Float[Array, "B W C"], Carried]]


class Candidates(Struct):
    """Those at `[:, d]` are for the nodes at depth `d + 1`."""

    tokens: Int[Array, "B depth C"]
    logits: Float[Array, "B depth C"]


class _Children(Struct):
    """Each parent's best, best first."""

    tokens: Int[Array, "B W K"]
    log_probs: Float[Array, "B W K"]
    logits: Float[Array, "B W C"]  # what they were drawn from
    carried: Carried


type _Expand = Callable[[int, Int[Array, "B W"], Carried], _Children]


def tree_from_successors(
    shape: TreeShape, context: Context, candidates: Candidates, correct: Correct, carried: Float[Array, "B 1 R"]
) -> Tree:
    """`carried` is the root's. The candidates have been guided, except by `Guide.reach`, which needs whole logits."""
    near_the_top = Guide(context.guide.reach)
    noise = context.noisy(jnp.zeros_like(candidates.logits), jnp.arange(1, shape.depth + 1), candidates.tokens)

    def expand(level: int, parents: Int[Array, "B W"], carried: Carried) -> _Children:
        correction, carried = correct(level, parents, carried)
        logits = near_the_top(candidates.logits[:, level, None] + correction, jnp.full_like(parents, -1))
        noisy = context.rows.sampling.tempered(logits) + noise[:, level, None]
        noisy = jnp.where(jnp.isfinite(noisy), noisy, jnp.finfo(noisy.dtype).min)
        best, index = top_k(noisy, shape.branching)
        log_probs = jnp.minimum(best - jax.nn.logsumexp(noisy, axis=-1, keepdims=True), 0)
        return _Children(take(candidates.tokens[:, level], index), log_probs, logits, carried)

    root = context.rows.newest
    if isinstance(shape, DynamicTree) and shape.top_k > 1:
        return _best_first(shape, root, carried, expand)
    shape = shape if isinstance(shape, StaticTree) else StaticTree.chain(shape.depth)
    tree, logits = _static(shape, root, carried, expand)
    if not shape.draws_in_order:
        return tree
    levels = np.minimum([0, *map(len, shape.choices)], shape.depth - 1)
    whole = jnp.full((*tree.tokens.shape, context.target.config.vocab_size), -jnp.inf, logits.dtype)
    rows, nodes, _ = np.indices((*tree.tokens.shape, 1), sparse=True)
    return tree.replace(drawn_from=whole.at[rows, nodes, candidates.tokens[:, levels]].max(logits))


def _best_first(shape: DynamicTree, root: Int[Array, " B"], carried: Carried, expand: _Expand) -> Tree:
    """Exactly the likeliest nodes, as each level keeps as many as could have a place in the tree.

    The child of rank j of a level's i-th best node is no likelier than that node and the i before it, than its own j
    elder siblings, or than that node's ancestors. So the pairs (i, j) that are worth a look are known beforehand.
    """
    tokens = root[:, None]
    scores = jnp.zeros(tokens.shape)
    start = -1
    levels = []
    for level in range(shape.depth):
        room = shape.size - 1 - level
        children = expand(level, tokens, carried)
        width = tokens.shape[1]
        nodes, ranks = np.nonzero(np.add.outer(np.arange(width), np.arange(shape.top_k)) < room)
        scores, pairs = top_k(scores[:, nodes] + children.log_probs[:, nodes, ranks], min(room, len(nodes)))
        parents = jnp.asarray(nodes)[pairs]
        tokens = take(children.tokens[:, nodes, ranks], pairs)
        carried = take(children.carried, parents)
        levels.append((scores, tokens, start + parents))
        start += width
    return likeliest_nodes(root, levels, shape.size)


def _static(
    shape: StaticTree, root: Int[Array, " B"], carried: Carried, expand: _Expand
) -> tuple[Tree, Float[Array, "B N C"]]:
    """Also the logits of each node's children. The deepest nodes have none, so any will do for them."""
    paths = [(), *shape.choices]
    tokens = [root[:, None]]
    log_probs = []
    logits = []
    for level in range(shape.depth):
        children = expand(level, tokens[-1], carried)
        above = [path for path in paths if len(path) == level]
        nodes, ranks = np.transpose([(above.index(path[:-1]), path[-1]) for path in paths if len(path) == level + 1])
        tokens.append(children.tokens[:, nodes, ranks])
        log_probs.append(children.log_probs[:, nodes, ranks])
        carried = children.carried[:, nodes]
        logits.append(children.logits)
    logits.append(logits[-1][:, nodes])
    tree = static_tree(shape, root, jnp.concatenate(tokens[1:], axis=1), jnp.concatenate(log_probs, axis=1))
    return tree, jnp.concatenate(logits, axis=1)
