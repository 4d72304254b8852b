"""The order in which the scan takes a tree's nodes. It depends on no layer, so XLA computes it once for a pass.

A node reads its parent's state, so a leaf needs none of its own. Siblings come together, and their parents depth first.
Then the state at hand is mostly the right one, or one step short of it. Otherwise it is replayed from the root.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.kernels.gather import take
from specjax.kernels.recurrent.scan import dictionary_order

# A visit has its node; how many of its ancestors below the root the state has taken in, and their number; the first
# that is still to be taken in; and then all of them.
NODE, TAKEN, ANCESTORS, NEXT, PATH = range(5)


def visits(lineage: Int[Array, "B Q levels"]) -> Int[Array, "B Q _"]:
    """The root comes first. A node that lies too deep for its lineage is taken as a child of the root."""
    batch, size, levels = lineage.shape
    depths = jnp.sum(lineage != 0, axis=-1, keepdims=True)
    ancestors = jnp.where(depths < levels, jnp.maximum(depths - 1, 0), 0)
    above = ancestors - jnp.arange(max(levels - 1, 1))
    paths = jnp.where(above > 0, jnp.take_along_axis(lineage, above, axis=-1, mode="clip"), 0)
    nodes = jnp.broadcast_to(jnp.arange(size)[:, None], (batch, size, 1))
    order, _ = dictionary_order(jnp.concatenate([paths, nodes], axis=-1))

    paths, ancestors = take(paths, order), take(ancestors, order)
    before = jnp.roll(paths, 1, axis=1)
    goes_on = jnp.all((before == 0) | (before == paths), axis=-1, keepdims=True)
    taken = jnp.where(goes_on, jnp.roll(ancestors, 1, axis=1), 0)
    upcoming = jnp.take_along_axis(paths, taken, axis=-1, mode="clip")
    fields = jnp.concatenate([order[..., None], taken, ancestors, upcoming, paths], axis=-1).astype(jnp.int32)
    return jnp.pad(fields, [(0, 0), (0, 0), (0, -fields.shape[-1] % 4)])  # a copy moves rows of 16 bytes
