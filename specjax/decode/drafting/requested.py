"""What single requests change in the drafter's trees: a prediction's chain, and a static tree of their own."""

import jax.numpy as jnp
from jax import lax

from specjax.decode.drafting.prediction import with_prediction
from specjax.decode.rows import DraftSettings, Rows
from specjax.decode.sampling.accept import Fidelity, Rule
from specjax.decode.tree import Tree
from specjax.kernels.gather import take


def as_requested(tree: Tree, rows: Rows, rule: Rule) -> Tree:
    """Both are behind one branch, which a round skips if no running row has either."""
    settings = rows.draft_settings
    predicted_from = rows.predicted_from if rule.fidelity is Fidelity.TEXT else None
    if tree.size == 1 or (settings is None and predicted_from is None):
        return tree
    tree = tree if rule.needs_draws else tree.replace(drawn_from=None)

    def changed() -> Tree:
        predicted = tree if predicted_from is None else with_prediction(tree, rows)
        return predicted if settings is None else _within_choices(predicted, settings)

    has_prediction = False if predicted_from is None else predicted_from < rows.tokens.shape[1]
    has_choices = False if settings is None else settings.has_choices
    return lax.cond((rows.running & (has_prediction | has_choices)).any(), changed, lambda: tree)


def _within_choices(tree: Tree, settings: DraftSettings) -> Tree:
    index = jnp.arange(tree.size)
    is_elder = (tree.parents[:, :, None] == tree.parents[:, None]) & (index > 0) & (index < index[:, None])
    paths = take(jnp.where(index > 0, is_elder.sum(axis=-1), -1), tree.lineage())
    # A smaller form of the drafter is shallower. Its paths end in -1, which no longer choice has there.
    choices = settings.choices[..., : paths.shape[-1]]
    is_chosen = (paths[:, :, None] == choices[:, None]).all(axis=-1).any(axis=-1)
    kept = (index == 0) | ((index < tree.live[:, None]) & (is_chosen | ~settings.has_choices[:, None]))
    if tree.drawn_from is None:
        return tree.only(kept)
    sources = tree.replace(tokens=jnp.broadcast_to(index, kept.shape)).only(kept).tokens
    return tree.only(kept).replace(drawn_from=take(tree.drawn_from, sources))
