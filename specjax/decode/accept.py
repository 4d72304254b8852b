"""Which drafts stand."""

import jax.numpy as jnp

from specjax.decode.rows import Rows
from specjax.decode.sampling import Logits
from specjax.decode.tree import Path, Tree, take


def accept(tree: Tree, logits: Logits, rows: Rows) -> Path:
    """Pick after each node the very token that plain decoding would, and keep the drafts that equal it."""
    shaped = rows.sampling.shaped(logits, rows.running)
    choices = jnp.argmax(rows.sampling.noisy(shaped, rows.lengths[:, None] + tree.depths()), axis=-1)
    return tree.deepest_path(tree.tokens == take(choices, tree.parents), choices)
