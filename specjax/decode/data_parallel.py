"""Rows that the caller has spread over devices. Each device runs its own rows, with the whole model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config as jax_config
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array


def on_own_rows[T](function: Callable[..., T], tokens: Array, per_row: Any, shared: Any, own: Any = None) -> T:
    """`function(tokens, per_row, shared, own)`, wherever the rows of `tokens` are. It is not differentiated.

    Under a mesh with explicit axes, the arrays of `per_row` and of the result are split along their first axis as
    `tokens` is, and `own` stays as it is laid out. Inside a `shard_map`, the result varies as `tokens` does.
    """
    arguments = jax.lax.stop_gradient((tokens, per_row, shared, own))
    kind = jax.typeof(tokens)
    mesh = kind.sharding.mesh
    if mesh.explicit_axes:
        rows = PartitionSpec(kind.sharding.spec[0])
        specs = (rows, rows, PartitionSpec(), jax.tree.map(lambda array: jax.typeof(array).sharding.spec, own))
        placed = [
            jax.reshard(part, NamedSharding(mesh, spec)) for part, spec in zip(arguments[:3], specs, strict=False)
        ]
        axes = set(mesh.explicit_axes)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=rows, axis_names=axes, check_vma=False)
        return jax.jit(mapped)(*placed, arguments[3])

    varying = frozenset().union(*map(_varying_axes, jax.tree.leaves(arguments)))
    if not varying:
        return function(*arguments)
    # Loops start from constants, which JAX would refuse beside the varying rows. It has no public switch for that.
    # A copy that is made without the checks forgets how it varies.
    with jax_config._check_vma(False):
        result = jax.jit(lambda *arguments: function(*jax.tree.map(_forgetting, arguments)))(*arguments)
    return jax.tree.map(lambda array: jax.lax.pcast(array, tuple(varying - _varying_axes(array)), to="varying"), result)


def _varying_axes(array: Any) -> frozenset[str]:
    return jax.typeof(array).mat.varying


def _forgetting(array: Array) -> Array:
    return jax.lax.select(jnp.ones(array.shape, bool), array, array)
