"""One step of training: gradients in the target's dtype, applied to float32 weights."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from specjax.pytree import Struct
from specjax.train.data.batches import Batch
from specjax.train.data.teacher import States
from specjax.train.programs import COMPILER_OPTIONS
from specjax.train.recipes.recipe import Recipe, Tally, cast
from specjax.train.settings import Plan

_VECTOR_RATE, _TABLE_RATE = 0.5, 0.1  # as shares of Muon's
_WARM_UP, _COOL_DOWN = 0.02, 0.7  # shares of the run

type Role = Literal["matrix", "vector", "table"]


def optimiser(roles: list[Role]) -> optax.GradientTransformation:
    """For a list of weights: Muon for matrices, and Adam for the rest. The caller applies the learning rate.

    A table has a row for each token. It is no matrix to Muon, as most of its rows get hardly any gradient.
    """
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    rules = {
        "matrix": optax.contrib.scale_by_muon(weight_dimension_numbers=lambda x: jax.tree.map(lambda _: last_two, x)),
        "vector": optax.chain(optax.scale_by_adam(b2=0.95), optax.scale(_VECTOR_RATE)),
        "table": optax.chain(optax.scale_by_adam(b2=0.95), optax.scale(_TABLE_RATE)),
    }
    return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(rules, roles))


def rate_share(progress: float) -> float:
    """The learning rate rises, holds, and falls in a line to zero."""
    return min(0.1 + progress / _WARM_UP, 1.0, (1 - progress) / _COOL_DOWN)


class Learner[N: nnx.Module](Struct):
    """All that a step changes."""

    network: N
    moments: optax.OptState

    @classmethod
    def create(cls, recipe: Recipe[N], network: N) -> Self:
        roles, blocks = _parts(nnx.state(network, recipe.trained))
        return cls(network, optimiser(roles).init(blocks))


@functools.partial(jax.jit, static_argnames="plan")
def begin(recipe: Recipe, plan: Plan, batch: Batch, states: States) -> Learner:
    return Learner.create(recipe, recipe.create(plan, jax.random.key(plan.seed), batch, states))


def trained_weights(recipe: Recipe, network: nnx.Module) -> list[Array]:
    """In the order of their gradients."""
    return jax.tree.leaves(nnx.state(network, recipe.trained))


@functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def gradients(recipe: Recipe, network: nnx.Module, batch: Batch, states: States) -> tuple[list[Array], Tally]:
    """Of the summed loss, so that those of several batches add up."""
    graph, weights, *rest = nnx.split(network, recipe.trained, ...)

    def loss(weights: nnx.State) -> tuple[Float[Array, ""], Tally]:
        return recipe.loss(cast(nnx.merge(graph, weights, *rest), recipe.target.dtype), batch, states)

    sums, tally = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.leaves(sums), tally


@jax.jit
def add[T](a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


@jax.jit
def are_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


@functools.partial(jax.jit, static_argnames="kind", donate_argnames="learner", compiler_options=COMPILER_OPTIONS)
def update(kind: type[Recipe], learner: Learner, sums: list[Array], slots: float, rate: float) -> Learner:
    graph, weights, *rest = nnx.split(learner.network, kind.trained, ...)
    roles, blocks = _parts(weights)
    means = [total.reshape(block.shape) / slots for total, block in zip(sums, blocks, strict=True)]
    changes, moments = optimiser(roles).update(means, learner.moments)
    changes = jax.tree.unflatten(jax.tree.structure(weights), changes)
    weights = jax.tree.map(lambda weight, change: weight - rate * change.reshape(weight.shape), weights, changes)
    return Learner(nnx.merge(graph, weights, *rest), moments)


def _parts(weights: nnx.State) -> tuple[list[Role], list[Array]]:
    """Muon's cost grows with the square of a matrix's shorter side, so it takes the fused attention one in thirds."""
    roles: list[Role] = []
    blocks = []
    for path, leaf in jax.tree.leaves_with_path(weights):
        name = jax.tree_util.keystr(path)
        is_table = "outputs" in name or "codebook" in name
        roles.append("vector" if leaf.ndim == 1 else "table" if is_table else "matrix")
        blocks.append(leaf.reshape(3, -1, leaf.shape[-1]) if "qkv" in name and len(leaf) % 3 == 0 else leaf)
    return roles, blocks
