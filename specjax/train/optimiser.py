"""One step of training: gradients in the target's dtype, applied to float32 weights."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from specjax.pytree import Struct
from specjax.train.batches import Batch
from specjax.train.recipe import Recipe, Tally, cast
from specjax.train.teacher import States

_ADAM_SHARE = 0.1  # of the learning rate
_WARM_UP, _COOL_DOWN = 0.02, 0.7  # shares of the run


def optimiser(is_matrix: Any) -> optax.GradientTransformation:
    """Muon for the leaves that `is_matrix` marks and Adam for the rest. The caller applies the learning rate."""
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: last_two, tree))
    adam = optax.chain(optax.scale_by_adam(b2=0.95), optax.scale(_ADAM_SHARE))
    return optax.chain(optax.clip_by_global_norm(1.0), optax.partition({True: muon, False: adam}, is_matrix))


def rate_share(progress: float) -> float:
    """The learning rate rises, holds, and falls in a line to zero."""
    return min(0.1 + progress / _WARM_UP, 1.0, (1 - progress) / _COOL_DOWN)


class Learner[N: nnx.Module](Struct):
    """All that a step changes. The weights are a flat list, as optax and Orbax take it."""

    network: N
    moments: optax.OptState

    @classmethod
    def create(cls, recipe: Recipe[N], network: N) -> Self:
        weights = nnx.state(network, recipe.trained)
        return cls(network, _optimiser_for(weights).init(jax.tree.leaves(weights)))


@jax.jit
def gradients(recipe: Recipe, network: nnx.Module, batch: Batch, states: States) -> tuple[list[Array], Tally]:
    """Of the summed loss, so that those of several batches add up."""
    graph, weights, rest = nnx.split(network, recipe.trained, ...)

    def loss(weights: nnx.State) -> tuple[Float[Array, ""], Tally]:
        return recipe.loss(cast(nnx.merge(graph, weights, rest), recipe.target.dtype), batch, states)

    sums, tally = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.leaves(sums), tally


@jax.jit
def add[T](a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


@jax.jit
def are_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


@functools.partial(jax.jit, static_argnames="kind", donate_argnames="learner")
def update(kind: type[Recipe], learner: Learner, sums: list[Array], slots: float, rate: float) -> Learner:
    graph, weights, rest = nnx.split(learner.network, kind.trained, ...)
    leaves, structure = jax.tree.flatten(weights)
    changes, moments = _optimiser_for(weights).update([total / slots for total in sums], learner.moments)
    weights = jax.tree.unflatten(
        structure, [leaf - rate * change for leaf, change in zip(leaves, changes, strict=True)]
    )
    return Learner(nnx.merge(graph, weights, rest), moments)


def _optimiser_for(weights: nnx.State) -> optax.GradientTransformation:
    """A table with a row for each token is no hidden matrix: most of its rows get hardly any gradient."""
    leaves = jax.tree.leaves_with_path(weights)
    return optimiser([leaf.ndim == 2 and "outputs" not in jax.tree_util.keystr(path) for path, leaf in leaves])
