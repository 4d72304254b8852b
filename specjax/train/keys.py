"""The key under which each array of a `Learner` is saved. Weights go by their names in the drafter's own checkpoint."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey

from specjax.train.fitting.optimiser import Learner
from specjax.train.recipes.recipe import Recipe


def by_key(recipe: Recipe, learner: Learner) -> dict[str, jax.Array]:
    """In the order of its leaves: `weights/NAME`, `RULE/MOMENT/NAME` and `RULE/FIELD`, such as `matrix/count`."""
    names = recipe.tensor_names(learner.network)

    def name_of(path: KeyPath) -> str:
        # The last part of a path leads from a variable to its value. Tensors that are trained as one are joined by +.
        return "+".join(names[jax.tree_util.keystr(path[:-1], simple=True, separator=".")])

    arrays = {f"weights/{name_of(path)}": leaf for path, leaf in jax.tree.leaves_with_path(learner.network)}
    trained = [name_of(path) for path, _ in jax.tree.leaves_with_path(nnx.state(learner.network, recipe.trained))]
    for path, leaf in jax.tree.leaves_with_path(learner.moments):
        [rule] = [part.key for part in path if isinstance(part, DictKey)]
        field = [part.name for part in path if isinstance(part, GetAttrKey)][-1]
        is_moment = isinstance(path[-1], SequenceKey)
        arrays[f"{rule}/{field}/{trained[path[-1].idx]}" if is_moment else f"{rule}/{field}"] = leaf
    return arrays


def from_keys(recipe: Recipe, like: Learner, arrays: Mapping[str, np.ndarray]) -> Learner:
    leaves = [jax.device_put(arrays[key], leaf.sharding) for key, leaf in by_key(recipe, like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
