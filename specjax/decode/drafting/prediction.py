"""Drafts from the text that a request expects, such as the file that it is editing.

A prediction lies at the far end of its row's tokens. The output overwrites its start, which has been used by then.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.decode.drafting.matching import LONGEST_MATCH, chance_of_lasting, match_lengths
from specjax.decode.rows import Rows
from specjax.decode.tree import Tree
from specjax.kernels.gather import take

CLEARANCE = 2 * LONGEST_MATCH  # between a prompt and its prediction, so that what a match compares is still there
_UNKNOWN_WORTH = 1.0  # accepted drafts a round, for a drafter that gives no chances


def with_prediction(tree: Tree, rows: Rows) -> Tree:
    """A chain from the prediction takes the place of the drafter's tree, in the rows where it promises more."""
    index = jnp.arange(tree.size)
    length = min(tree.max_depth, tree.size - 1)
    source, matched = _best_match(rows)
    count = jnp.where(matched > 0, jnp.minimum(rows.tokens.shape[1] - source, length), 0)
    chances = chance_of_lasting(matched.astype(jnp.float32), tree.size - 1)
    chain = Tree(
        tokens=rows.window(source - 1, tree.size).at[:, 0].set(tree.tokens[:, 0]),
        parents=jnp.broadcast_to(jnp.maximum(index - 1, 0) * (tree.is_chain | (index <= length)), tree.tokens.shape),
        live=count + 1,
        max_depth=tree.max_depth,
    ).with_chances(chances)
    better = _worth(chain) > _worth(tree)

    def choose(name: str) -> Array:
        ours, theirs = getattr(chain, name), getattr(tree, name)
        return jnp.where(better.reshape(-1, *[1] * (ours.ndim - 1)), ours, theirs)

    names = ("tokens", "parents", "live") + (() if tree.chances is None else ("chances",))
    return tree.replace(**{name: choose(name) for name in names})


def _best_match(rows: Rows) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """The place in the prediction after the longest match, and its length. Of equals, the nearest to the output's."""
    assert rows.predicted_from is not None
    width = rows.tokens.shape[1]
    places = jnp.arange(width)
    first = rows.predicted_from[:, None]
    written = (rows.lengths - rows.prompt_lengths)[:, None]
    intact = places - jnp.maximum(first, rows.lengths[:, None])  # of its tokens before each place
    matched = jnp.minimum(match_lengths(rows, LONGEST_MATCH, intact > 0), intact)
    # An output that has been the prediction from its start is as sure to go on as any.
    matched = jnp.where((places == first + written) & (matched == written), LONGEST_MATCH, matched)
    source = jnp.argmax(matched * 2 * width - jnp.abs(places - first - written), axis=1)
    return source, take(matched, source)


def _worth(tree: Tree) -> Array:
    """The drafts that it can expect to have accepted."""
    if tree.chances is None:
        return jnp.minimum(tree.live - 1, _UNKNOWN_WORTH)
    return jnp.sum(tree.chances, axis=1, where=jnp.arange(tree.size) < tree.live[:, None]) - 1
